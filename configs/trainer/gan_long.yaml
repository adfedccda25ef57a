steps: 200000
batch_size: 64
log_every: 100
checkpoint_every: 2000
validate_every: 2000
validation_samples: 2000
test_samples: 5000
