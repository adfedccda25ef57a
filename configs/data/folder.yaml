name: folder
root: null # A folder or a zip of labelled images.
ways: 5
shots: 1
queries: 5
train_ways: null
train_queries: null
train_shift: 0
train_mirror: false
size: 32
channels: 3
rotate: false
split_ways: ${.ways}
min_examples: 0
resplit: false
