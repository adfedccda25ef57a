name: sinusoid
root: null # Not read: the data is generated.
ways: 1
shots: 10
queries: 10
train_shots: null
min_shots: null
