# @package _global_
# Finn et al. 2017, section 5.2.
defaults:
  - maml_omniglot_20w1s
  - _self_

data: {shots: 5, queries: 5}
