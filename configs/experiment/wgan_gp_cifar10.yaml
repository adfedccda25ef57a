# @package _global_
# Gulrajani et al. 2017, with the settings of its code: the DCGAN-style pair.
defaults:
  - override /task: gan_cifar10

algorithm: {penalty_weight: 10.0, average: 0.0}
optimizer: {beta1: 0.5}
trainer: {steps: 200000, batch_size: 64}
