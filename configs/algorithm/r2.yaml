name: r2
loss: non_saturating
penalty: r2
critic_steps: 1
augment: false
