# train.yaml puts this into the optimizer section.
lr: 0.003
