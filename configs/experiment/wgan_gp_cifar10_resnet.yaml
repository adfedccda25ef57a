# @package _global_
# Gulrajani et al. 2017, with the settings of its code: the unconditional ResNet pair.
defaults:
  - override /task: gan_cifar10
  - override /model: gan_resnet

algorithm: {penalty_weight: 10.0, average: 0.0}
optimizer: {lr: 0.0002, beta1: 0.0, schedule: linear}
trainer: {steps: 100000, batch_size: 64}
