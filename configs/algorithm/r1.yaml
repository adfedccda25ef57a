name: r1
loss: non_saturating
penalty: r1
critic_steps: 1
augment: false
