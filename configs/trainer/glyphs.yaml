steps: 800
tasks_per_step: 16
log_every: 10
checkpoint_every: 100
validate_every: 200
validation_tasks: 192
test_tasks: 600
