# @package _global_
# WGAN-GP on Omniglot's drawings.
defaults:
  - override /data: gan_omniglot
  - override /model: gan_dcgan_small
  - override /inner_loop: gan_images
  - override /algorithm: wgan_gp
  - override /optimizer: gan_adam_fast
  - override /trainer: gan_images

task: gan_omniglot
