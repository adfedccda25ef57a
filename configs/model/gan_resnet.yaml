name: gan_resnet
latent: 128
width: 128
conditional: false
layer_norm: false
state_dict: null
