# @package _global_
# A backbone from timm or transformers. docs/pretrained.md explains the keys.
defaults:
  - override /algorithm: protonet

model:
  name: pretrained
  id: facebook/dinov2-small # A name on Hugging Face, or a folder.
  revision: null
  learn: last
  blocks: 4
  lora_rank: 8
  state_dict: null
data:
  size: null # The backbone's own.
algorithm:
  batch_norm: frozen
optimizer:
  lr: 0.0003
  schedule: cosine
trainer:
  steps: 1000
