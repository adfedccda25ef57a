# @package _global_
algorithm:
  penalty_weight: 0.02
optimizer:
  lr: 0.003
