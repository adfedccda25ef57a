# @package _global_
# 5-way 1-shot CIFAR-FS (Bertinetto et al. 2019), with a shorter run.
defaults:
  - override /data: cifar_fs
  - override /model: conv4_pool
  - override /inner_loop: photos
  - override /trainer: cifar_fs

task: cifar_fs
