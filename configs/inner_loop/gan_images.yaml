# @package algorithm
penalty_weight: 10.0
penalty_every: 1
average: 0.99
