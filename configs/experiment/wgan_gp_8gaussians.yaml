# @package _global_
# Gulrajani et al. 2017, with the settings of its code.
defaults:
  - override /task: gan_toy
  - override /optimizer: gan_adam

model: {width: 512}
algorithm: {penalty_weight: 0.1, average: 0.0}
optimizer: {beta1: 0.5}
trainer: {steps: 100000, batch_size: 256, log_every: 100, checkpoint_every: 2000, validate_every: 2000}
