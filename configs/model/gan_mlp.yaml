name: gan_mlp
latent: 2
width: 128
conditional: false
layer_norm: false
state_dict: null
