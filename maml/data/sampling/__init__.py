"""From examples to what a trainer draws. Read `episodes` and `classes` for tasks, and `samples` for GANs."""
