name: conv4
filters: 64
downsample: stride
head: mean
state_dict: null
