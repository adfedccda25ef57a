# @package _global_
# WGAN-GP on CIFAR-10, with the paper's DCGAN-style pair. It wants a GPU.
defaults:
  - override /data: gan_cifar10
  - override /model: gan_dcgan
  - override /inner_loop: gan_images
  - override /algorithm: wgan_gp
  - override /optimizer: gan_adam
  - override /trainer: gan_long

task: gan_cifar10
