# @package _global_
defaults:
  - override /data: custom
  - override /model: custom
  - override /optimizer: adam_cosine
  - override /inner_loop: sinusoid
  - override /trainer: sinusoid

task: navigation
data: {_target_: examples.navigation.Goals}
model: {_target_: examples.navigation.GaussianPolicy}
loss: {_target_: examples.navigation.policy_gradient}
metrics:
  return: {_target_: examples.navigation.mean_return}
algorithm:
  _target_: maml.MetaLearner
  optimizer: {_target_: examples.navigation.HalvedAfterFirst}
  inner_lr: 0.5
  inner_steps: 1
  test_inner_steps: 3
optimizer: {lr: 0.003, clip_norm: 1.0}
trainer:
  steps: 300
  tasks_per_step: 40
  tasks_per_batch: 20 # The rollouts are tensor code, so they can be batched.
  log_every: 10
  checkpoint_every: 50
  validate_every: 50
  validation_tasks: 40
  test_tasks: 200
  score: return
