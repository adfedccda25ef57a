# @package algorithm
critic_steps: 5
penalty_weight: 10.0
penalty_every: 1
average: 0.99
