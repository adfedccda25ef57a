# Implicit MAML (Rajeswaran et al. 2019).
defaults: [maml, _self_]
name: imaml
inner_steps: 6
test_inner_steps: 6
proximal: 0.5
estimator: implicit
