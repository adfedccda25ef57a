# @package algorithm
inner_lr: 0.4 # On the mean loss over the support set.
inner_steps: 1
test_inner_steps: 3
