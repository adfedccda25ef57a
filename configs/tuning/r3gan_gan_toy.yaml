# @package algorithm
penalty_weight: 0.02
