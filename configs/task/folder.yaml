# @package _global_
# Few-shot classification of your own images: set data.root.
defaults:
  - override /data: folder
  - override /model: conv4_pool
  - override /inner_loop: photos
  - override /trainer: folder

task: folder
