defaults:
  - omniglot
  - _self_

steps: 5000
tasks_per_step: 4
validate_every: 500
validation_tasks: 200
