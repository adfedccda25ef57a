steps: 2000
tasks_per_step: 32
log_every: 10
checkpoint_every: 100
validate_every: 200
validation_tasks: 384
test_tasks: 600
