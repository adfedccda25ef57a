# First-order MAML (Finn et al. 2017).
defaults: [maml, _self_]
name: fomaml
inner_lr: 0.1
inner_steps: 3
first_order: true
