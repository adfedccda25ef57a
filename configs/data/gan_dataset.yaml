name: gan_dataset
root: null
dataset:
  _target_: ???
classes: null
size: null
value_range: [0.0, 1.0]
images: null
standardise: null
