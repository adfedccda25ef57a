defaults: [maml, _self_]
name: cavia
_target_: examples.cavia.CAVIA
context: 5
inner_lr: 1.0
test_inner_steps: 1
