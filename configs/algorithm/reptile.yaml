# @package _global_
# Nichol et al. 2018.
defaults:
  - maml@algorithm
  - _self_
algorithm:
  name: reptile
  inner_lr: 0.1
  inner_steps: 6
  test_inner_steps: 10
  estimator: reptile
optimizer:
  lr: 0.004
  schedule: linear
