name: gan_toy
root: null
distribution: 8gaussians # Or 25gaussians, swiss_roll.
