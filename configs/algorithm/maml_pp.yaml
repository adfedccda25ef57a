# @package _global_
# MAML++ (Antoniou et al. 2019).
defaults:
  - maml@algorithm
  - _self_
algorithm:
  name: maml_pp
  inner_lr: 0.1
  inner_steps: 3
  adapt_norms: false
  learn_lr: layer_step
  multi_step_until: 500
  first_order_until: 20
  # As in the authors' code. The paper's running statistics do not follow a task's adapted weights.
  batch_norm: transductive
  norms_per_step: true
optimizer:
  lr: 0.005
  schedule: cosine
  final_lr: 1.0e-05
