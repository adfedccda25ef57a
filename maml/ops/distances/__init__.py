"""Norms and distances, which are not smooth at zero. Read `vector_norms`, `squares` and `non_smooth`."""
