# @package _global_
# 10-shot regression of sine waves (Finn et al. 2017, section 5.1), with a shorter run.
defaults:
  - override /data: sinusoid
  - override /model: mlp
  - override /inner_loop: sinusoid
  - override /trainer: sinusoid

task: sinusoid
