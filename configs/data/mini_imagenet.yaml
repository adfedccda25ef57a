name: mini_imagenet
root: null # $MAML_DATA where that is set, else the cache folder.
ways: 5
shots: 1
queries: 15
train_ways: null
train_queries: null
train_shift: 0
train_mirror: false
train_warp: 0.0
train_shots: null
min_ways: null
min_shots: null
transform: null
train_transform: null
size: 84
