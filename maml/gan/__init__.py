"""Gradient penalties, adversarial losses and sample quality. Read `penalty` first, then `pair`."""
