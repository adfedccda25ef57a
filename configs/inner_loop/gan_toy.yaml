# @package algorithm
# A GAN has no inner loop. This group holds the algorithm's keys that depend on the data.
penalty_weight: 0.1 # As in the authors' code.
penalty_every: 1
average: 0.99
