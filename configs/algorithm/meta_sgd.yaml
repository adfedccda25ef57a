# Li et al. 2017.
defaults: [maml, _self_]
name: meta_sgd
test_inner_steps: 1
learn_lr: weight
