# Park and Oliva 2019.
defaults: [maml, _self_]
name: meta_curvature
test_inner_steps: 1
learn_curvature: true
