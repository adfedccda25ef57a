"""Batch norm and the other normalisations. Read `calls`, then `batch_norm`."""
