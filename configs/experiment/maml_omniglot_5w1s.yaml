# @package _global_
# Finn et al. 2017, section 5.2.
# Its code sums the loss over the ways, so its inner rate of 0.4 is 2.0 on a mean.
defaults:
  - override /task: omniglot
  - override /model: conv4
  - override /optimizer: adam

model: {head_std: 1.0}
algorithm: {inner_lr: 2.0, inner_steps: 1, test_inner_steps: 3, adapt_norms: false}
trainer:
  steps: 60000
  tasks_per_step: 32
  log_every: 100
  checkpoint_every: 500
  validate_every: 1000
  headline: as_trained # The paper's queries are normalised together.
