name: conv4
filters: 64
downsample: stride
head: mean
normalize: false
head_std: null
centre: false
state_dict: null
