# Body Only update in Inner Loop (Oh et al. 2021).
defaults: [maml, _self_]
name: boil
inner_lr: 0.5
adapt: body
