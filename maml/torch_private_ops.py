"""The private PyTorch calls of single operators."""

from typing import Any

import torch
from torch import Tensor


def sparse_indices(sparse: Tensor) -> Tensor:
    """The indices of a COO tensor as they were given, duplicates included. Way out: the error."""
    return sparse._indices()


def nodes_of(tensor: Tensor) -> list[Any]:
    """The tensor's `grad_fn` in each graph that it is part of, as every `torch.func.grad` has its own.

    Way out: the error.
    """
    functorch: Any = torch._C._functorch
    nodes = [tensor.grad_fn]
    while functorch.is_functorch_wrapped_tensor(tensor):
        tensor = functorch.get_unwrapped(tensor)
        nodes.append(tensor.grad_fn)
    return [node for node in nodes if node is not None]
