name: resnet12
widths: [64, 160, 320, 640]
state_dict: null
