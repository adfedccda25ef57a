name: wgan_gp
loss: wasserstein
penalty: two_sided
critic_steps: 5
augment: false
