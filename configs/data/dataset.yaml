name: dataset
root: null
dataset:
  _target_: ???
validation: null
test: null
ways: 5
shots: 1
queries: 5
train_ways: null
train_queries: null
train_shift: 0
train_mirror: false
size: null
rotate: false
split_ways: ${.ways}
min_examples: 0
resplit: false
