# @package _global_
# The mini-ImageNet settings of Finn et al. 2017 on the split of Bertinetto et al. 2019.
defaults:
  - override /task: cifar_fs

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
