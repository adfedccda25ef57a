# @package _global_
# Our recipe for 5-way 1-shot Omniglot on a CPU, and that of pretrained/omniglot-5w1s.
defaults:
  - override /task: omniglot
  - override /model: conv4_normalized
  - override /algorithm: anil
  - override /optimizer: adam_cosine

data: {train_ways: 40, train_shift: 2, train_mirror: true}
model: {filters: 64, head_std: 0.0}
algorithm: {inner_lr: 0.9, inner_steps: 1, test_inner_steps: 1}
optimizer: {lr: 0.006, warmup_steps: 50}
trainer:
  steps: 6000
  tasks_per_step: 1
  log_every: 50
  checkpoint_every: 500
  validate_every: 1500
  validation_tasks: 1000
  test_tasks: 5000
