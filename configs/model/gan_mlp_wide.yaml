# With enough latent dimensions for the columns of a table, or for a signal.
defaults: [gan_mlp, _self_]
latent: 32
