# @package algorithm
inner_lr: 0.05
inner_steps: 3
test_inner_steps: 3
