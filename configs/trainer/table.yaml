defaults:
  - sinusoid
  - _self_

steps: 3000
tasks_per_step: 16
validate_every: 100
validation_tasks: 192
