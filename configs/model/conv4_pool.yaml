# The paper's network for mini-ImageNet.
defaults:
  - conv4
  - _self_

filters: 32
downsample: pool
head: flatten
