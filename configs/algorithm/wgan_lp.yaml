name: wgan_lp
loss: wasserstein
penalty: one_sided
critic_steps: 5
augment: false
