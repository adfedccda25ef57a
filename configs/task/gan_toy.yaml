# @package _global_
# WGAN-GP on a two-dimensional toy set (Gulrajani et al. 2017), with a shorter run.
defaults:
  - override /data: gan_toy
  - override /model: gan_mlp
  - override /inner_loop: gan_toy
  - override /algorithm: wgan_gp
  - override /optimizer: gan_adam_fast
  - override /trainer: gan_toy

task: gan_toy
