"""Convolutions. `functions` has the three that are one another's derivatives, and `calls` leads there."""
