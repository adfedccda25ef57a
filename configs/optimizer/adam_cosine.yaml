# For runs of thousands of steps.
defaults: [adam, _self_]
lr: 0.005
schedule: cosine
