# @package _global_
# Antoniou et al. 2019, with the settings of its code.
defaults:
  - maml_pp_omniglot_5w1s
  - _self_

data: {ways: 20}
