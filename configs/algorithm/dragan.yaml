name: dragan
loss: non_saturating
penalty: dragan
critic_steps: 1
augment: false
