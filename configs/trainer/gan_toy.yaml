steps: 3000
batch_size: 256
log_every: 50
checkpoint_every: 500
validate_every: 250
validation_samples: 4096
test_samples: 8192
