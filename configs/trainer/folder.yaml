defaults:
  - omniglot
  - _self_

steps: 2000
tasks_per_step: 4
validate_every: 200
validation_tasks: 200
