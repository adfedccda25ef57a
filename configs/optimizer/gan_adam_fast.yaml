# For runs of thousands of steps, where the paper's have 100,000. The betas are those of its code.
defaults: [gan_adam, _self_]
lr: 0.001
beta1: 0.5
schedule: linear
