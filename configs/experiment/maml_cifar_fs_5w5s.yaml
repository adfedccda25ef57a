# @package _global_
# The same with five shots.
defaults:
  - maml_cifar_fs_5w1s
  - _self_

data: {shots: 5, queries: 5}
optimizer: {clip_value: 0.667}
