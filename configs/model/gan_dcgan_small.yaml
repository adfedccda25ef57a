name: gan_dcgan
latent: 64
width: 32
conditional: false
layer_norm: false
state_dict: null
