# MAML from a head of prototypes (Triantafillou et al. 2020).
defaults: [maml, _self_]
name: proto_maml
prototypes: true
inner_lr: 0.01
test_inner_steps: 1
