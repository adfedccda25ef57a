# Huang et al. 2024. The files in tuning/ have its weights.
name: r3gan
loss: relativistic
penalty: r1_r2
critic_steps: 1
augment: false
