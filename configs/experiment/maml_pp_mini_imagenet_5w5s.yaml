# @package _global_
# Antoniou et al. 2019, with the settings of its code.
defaults:
  - maml_pp_mini_imagenet_5w1s
  - _self_

data: {shots: 5}
