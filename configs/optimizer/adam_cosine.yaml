# For runs of thousands of steps.
defaults: [adam, _self_]
lr: 0.003
schedule: cosine
