"""An inner step on a GPU holds no copy of a large weight that the backward pass does not need."""

import pytest
import torch
from torch import nn

import maml

pytestmark = pytest.mark.cuda


def test_the_graph_keeps_no_weights_or_gradients_of_earlier_steps():
    # An embedding's derivatives do not read its weight.
    model = nn.Embedding(4096, 128, device="cuda")
    batch = torch.arange(4, device="cuda"), torch.ones(4, 128, device="cuda")

    def held(steps):
        before = torch.cuda.memory_allocated()
        adapted = maml.adapt(model, nn.functional.mse_loss, batch, steps=steps, lr=0.1)
        assert adapted(batch[0]).requires_grad
        return torch.cuda.memory_allocated() - before

    assert held(4) - held(1) < model.weight.nbytes
