# @package _global_
# Gulrajani et al. 2017, with the settings of its code.
defaults:
  - wgan_gp_8gaussians
  - _self_

data: {distribution: swiss_roll}
