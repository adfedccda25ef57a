"""Tests for a CUDA device, real or simulated. Apart from the trainer's, they need only PyTorch and pytest."""

import pytest
import torch

from maml.training.precision import rounding_as


@pytest.fixture(autouse=True)
def _float32_means_float32():
    """It also puts back the flags that a test sets."""
    with rounding_as("fp32", torch.device("cuda")):
        yield
