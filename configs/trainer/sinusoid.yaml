steps: 5000
tasks_per_step: 25
log_every: 50
checkpoint_every: 500
validate_every: 500
validation_tasks: 384
test_tasks: 600
