"""What Numba compiles. Each module but `vectors` runs the plans of its namesake in the package above."""
