# @package algorithm
inner_lr: 0.05 # The MAML paper's 0.01 on a loss summed over five ways.
