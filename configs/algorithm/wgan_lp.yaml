name: wgan_lp
loss: wasserstein
penalty: one_sided
