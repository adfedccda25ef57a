# @package _global_
# 5-way 1-shot Omniglot, tuned for a short run. experiment=maml_omniglot_5w1s is the paper's protocol.
defaults:
  - override /data: omniglot
  - override /model: conv4_normalized
  - override /optimizer: adam_cosine
  - override /inner_loop: characters
  - override /trainer: omniglot

task: omniglot
