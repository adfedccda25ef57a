"""Norms and distances, which have a kink at zero. Read `vector_norms`, then `squares` and `non_smooth`."""
