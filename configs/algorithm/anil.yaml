# Almost No Inner Loop (Raghu et al. 2020).
defaults: [maml, _self_]
name: anil
inner_steps: 5
test_inner_steps: 10
adapt: head
