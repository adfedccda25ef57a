name: dataset
root: null
dataset:
  _target_: ???
validation: null
test: null
ways: 5
shots: 1
queries: 5
size: null
rotate: false
split_ways: ${.ways}
min_examples: 0
resplit: false
