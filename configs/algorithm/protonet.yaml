# Prototypical networks (Snell et al. 2017).
defaults: [maml, _self_]
name: protonet
prototypes: true
adapt: head
inner_lr: 0.1
inner_steps: 0
test_inner_steps: 0
