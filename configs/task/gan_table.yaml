# @package _global_
# WGAN-GP on the rows of a table of numbers: set data.root.
defaults:
  - override /data: gan_table
  - override /model: gan_mlp_wide
  - override /inner_loop: gan_toy
  - override /algorithm: wgan_gp
  - override /optimizer: gan_adam_fast
  - override /trainer: gan_toy

task: gan_table
