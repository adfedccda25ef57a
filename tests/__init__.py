"""A regular package, so that the `tests` that torch-fidelity installs cannot take its place."""
