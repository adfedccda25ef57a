# @package _global_
# 5-way 1-shot mini-ImageNet (Finn et al. 2017, section 5.2), with a shorter run.
defaults:
  - override /data: mini_imagenet
  - override /model: conv4_pool
  - override /inner_loop: photos
  - override /trainer: mini_imagenet

task: mini_imagenet
