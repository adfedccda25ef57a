"""Fused operators, written out in ordinary ones. Each module stands alone; `activations` is the simplest."""
