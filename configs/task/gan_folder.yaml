# @package _global_
# WGAN-GP on your own images: set data.root.
defaults:
  - override /data: gan_folder
  - override /model: gan_dcgan_small
  - override /inner_loop: gan_images
  - override /algorithm: wgan_gp
  - override /optimizer: gan_adam_fast
  - override /trainer: gan_images

task: gan_folder
