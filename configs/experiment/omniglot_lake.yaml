# @package _global_
# Our recipe for Lake's task, 20-way 1-shot within one unseen alphabet, and that of pretrained/omniglot-lake.
defaults:
  - override /task: omniglot
  - override /model: conv4_normalized
  - override /algorithm: anil
  - override /optimizer: adam_cosine

data: {split: lake, within_alphabet: true, ways: 20, train_queries: 3, train_mirror: true, train_warp: 0.08}
model: {filters: 64, head_std: 0.0, centre: true}
# On a mean loss over 20 ways, this rate moves the head as far as 0.9 does over 5.
algorithm: {inner_lr: 3.6, inner_steps: 1, test_inner_steps: 1}
optimizer: {lr: 0.006, warmup_steps: 50}
trainer:
  steps: 24000
  tasks_per_step: 1
  log_every: 100
  checkpoint_every: 1000
  validate_every: 2000
  validation_tasks: 300
  test_tasks: 1000
