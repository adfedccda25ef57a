# @package _global_
# Antoniou et al. 2019, with the settings of its code: batch statistics, and second order from the start.
defaults:
  - override /task: omniglot
  - override /model: conv4_pool
  - override /optimizer: adam
  - override /algorithm: maml_pp

model: {filters: 64}
algorithm:
  inner_lr: 0.1
  inner_steps: 5
  test_inner_steps: 5
  multi_step_until: 5000
  first_order_until: 0
  batch_norm: transductive
optimizer: {lr: 0.001, schedule: cosine, final_lr: 1.0e-5}
trainer:
  steps: 50000
  tasks_per_step: 8
  log_every: 100
  checkpoint_every: 500
  validate_every: 500
  headline: as_trained # The paper's queries are normalised together.
