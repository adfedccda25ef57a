# @package _global_
# Few-shot regression from a CSV file: set data.root, data.task_column and data.target_column.
defaults:
  - override /data: table
  - override /model: mlp
  - override /inner_loop: table
  - override /trainer: table

task: table
