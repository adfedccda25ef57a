# @package _global_
# Finn et al. 2017, section 5.2. The clip is 10 / 15.
defaults:
  - maml_mini_imagenet_5w1s
  - _self_

data: {shots: 5, queries: 5}
optimizer: {clip_value: 0.667}
trainer: {tasks_per_step: 2}
