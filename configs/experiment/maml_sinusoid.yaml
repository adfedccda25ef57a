# @package _global_
# Finn et al. 2017, section 5.1: 10 shots, scored after one inner step.
defaults:
  - override /task: sinusoid

algorithm: {inner_lr: 0.01, inner_steps: 1, test_inner_steps: 1}
trainer: {steps: 70000, tasks_per_step: 25, log_every: 250, checkpoint_every: 2500, validate_every: 2500}
