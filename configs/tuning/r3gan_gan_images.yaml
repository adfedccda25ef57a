# @package algorithm
penalty_weight: 0.025 # Half of the paper's gamma for CIFAR-10.
