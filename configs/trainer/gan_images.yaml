steps: 2000
batch_size: 64
log_every: 10
checkpoint_every: 250
validate_every: 250
validation_samples: 1000
test_samples: 2000
