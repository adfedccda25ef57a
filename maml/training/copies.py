"""Copies of a user's module."""

import copy

from torch import Tensor, nn


def copy_module(model: nn.Module) -> nn.Module:
    # The old weight_norm keeps a tensor with a graph as an attribute, which deepcopy refuses.
    held = (value for module in model.modules() for value in vars(module).values())
    memo = {id(value): value.detach().clone() for value in held if isinstance(value, Tensor)}
    return copy.deepcopy(model, memo)
