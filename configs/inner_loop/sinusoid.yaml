# @package algorithm
inner_lr: 0.01
inner_steps: 1
test_inner_steps: 10
