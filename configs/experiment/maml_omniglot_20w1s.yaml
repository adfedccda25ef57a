# @package _global_
# Finn et al. 2017, section 5.2. Its inner rate of 0.1, on a sum over 20 ways, is again 2.0.
defaults:
  - maml_omniglot_5w1s
  - _self_

data: {ways: 20}
algorithm: {inner_steps: 5, test_inner_steps: 5}
trainer: {tasks_per_step: 16}
