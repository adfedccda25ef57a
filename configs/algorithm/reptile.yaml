# Nichol et al. 2018.
defaults: [maml, _self_]
name: reptile
inner_steps: 6
test_inner_steps: 10
estimator: reptile
