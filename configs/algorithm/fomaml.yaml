# First-order MAML (Finn et al. 2017).
defaults: [maml, _self_]
name: fomaml
first_order: true
