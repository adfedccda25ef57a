# Algorithm 1 of Gulrajani et al. (2017).
name: adam
lr: 0.0001
weight_decay: 0.0
beta1: 0.0
beta2: 0.9
eps: 1.0e-8
