# @package algorithm
# Each algorithm's own rate and steps suit small images. Only iMAML reads these two: a few inner steps leave
# it far from a minimum, where an undamped solve gives little to learn from.
cg_steps: 2
cg_damping: 5.0
