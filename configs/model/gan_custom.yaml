name: gan_custom
latent: 128 # Or a shape, such as [100, 1, 1].
conditional: false
state_dict: null
generator:
  _target_: ???
critic:
  _target_: ???
