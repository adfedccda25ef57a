# A head that starts near zero, on features of one length, compares examples by cosine after one step.
defaults:
  - conv4_pool
  - _self_

normalize: true
head_std: 0.01
