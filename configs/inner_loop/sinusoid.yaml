# @package algorithm
inner_lr: 0.01
test_inner_steps: 10
