"""Tests for a CUDA device, real or simulated. Apart from the trainer's, they need only PyTorch and pytest."""

import pytest
import torch

from maml.compiling import cuda_graph
from maml.training.precision import rounding_as
from tests.conftest import _is_simulated


@pytest.fixture(autouse=True)
def _float32_means_float32():
    """It also puts back the flags that a test sets."""
    with rounding_as("fp32", torch.device("cuda")):
        yield


@pytest.fixture
def working_graphs(monkeypatch):
    """A simulated device's replay does nothing. There, one reruns the operators into the captured outputs."""

    def capture(run, stream):
        outputs = run()
        return outputs, lambda: [old.copy_(new) for old, new in zip(outputs, run(), strict=True)]

    if _is_simulated():
        monkeypatch.setattr(cuda_graph, "capture", capture)
