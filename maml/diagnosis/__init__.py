"""Finding out whether gradients are right: `checking` for a user's model, and `doctor` for a machine."""
