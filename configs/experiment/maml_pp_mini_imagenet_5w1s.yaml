# @package _global_
# Antoniou et al. 2019, with the settings of its code, whose outer rate is flat here.
defaults:
  - override /task: mini_imagenet
  - override /algorithm: maml_pp

model: {filters: 48}
algorithm:
  inner_lr: 0.1
  inner_steps: 5
  test_inner_steps: 5
  multi_step_until: 7500
  first_order_until: 0
  batch_norm: transductive
optimizer: {lr: 0.001, schedule: constant, clip_value: 10.0}
trainer:
  steps: 50000
  tasks_per_step: 2
  log_every: 100
  checkpoint_every: 500
  validate_every: 500
  headline: as_trained # The paper's queries are normalised together.
