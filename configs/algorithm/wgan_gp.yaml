name: wgan_gp
loss: wasserstein
penalty: two_sided
