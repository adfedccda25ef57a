# @package algorithm
penalty_weight: 0.1 # As in the authors' code.
penalty_every: 1
average: 0.99
