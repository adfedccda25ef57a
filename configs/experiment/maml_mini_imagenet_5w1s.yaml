# @package _global_
# Finn et al. 2017, section 5.2.
# Its code's losses are sums: on means, its inner rate of 0.01 is 0.05, and its clip of 10 is 10 / 75.
defaults:
  - override /task: mini_imagenet

data: {queries: 1, train_queries: 15}
algorithm: {inner_lr: 0.05, inner_steps: 5, test_inner_steps: 10, adapt_norms: false}
optimizer: {clip_value: 0.133}
trainer:
  steps: 60000
  tasks_per_step: 4
  log_every: 100
  checkpoint_every: 500
  validate_every: 1000
  headline: as_trained # The paper's queries are normalised together.
