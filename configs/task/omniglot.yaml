# @package _global_
# 5-way 1-shot Omniglot (Finn et al. 2017, section 5.2), with a shorter run.
defaults:
  - override /data: omniglot
  - override /model: conv4
  - override /inner_loop: characters
  - override /trainer: omniglot

task: omniglot
