name: lstm
units: 128
layers: 1
state_dict: null
