"""What the loop can train. Read `meta` first; `gan` has the same shape, and `pictures` draws for both."""
