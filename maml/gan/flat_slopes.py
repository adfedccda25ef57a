"""Spare a penalty's backward pass the zeros that are a rectifier's second derivative.

Autograd would send them through the whole critic: a third of a penalty's convolutions. Which gradients those
are can be read from the graph, so nothing waits for the device.
"""

from typing import Any

import torch
from torch import Tensor

from maml import torch_private
from maml.policy.policy import note

_LAYERS = ("Threshold", "LeakyRelu", "Hardtanh", "MaxPool2DWithIndices", "AvgPool2D", "AdaptiveAvgPool2D")
# The nodes of those piecewise linear layers' gradients. Their second result, for the layer's input, is zeros.
_FLAT = frozenset(f"{layer}BackwardBackward0" for layer in _LAYERS)


def without_flat_slopes(gradient: Tensor, points: Tensor, first: int) -> Tensor:
    """The critic's `gradient` in `points`, less those zeros. `first` numbers the first node of its call."""
    seen: set[Any] = {None}
    flat = _new_nodes([gradient.grad_fn], seen)[1]
    # These are reached by nothing but zeros.
    spared = _new_nodes([node.next_functions[1][0] for node in flat], seen)[0]
    # Whoever differentiates in an earlier result, such as a fast weight, expects its zeros. Autocast's
    # copies of the weights are nobody's.
    if not spared or any(
        torch_private.node_number(n) < first and n.name() != "ToCopyBackward0" for n in spared
    ):
        return gradient
    for node in flat:
        node.register_hook(_drop_zeros)
    note("gradient_penalty", "left out the zeros of piecewise linear layers")
    leaves = [node.variable for node in spared if getattr(node, "variable", points) is not points]
    return _WithZeros.apply(gradient, *leaves) if leaves else gradient


def _new_nodes(waiting: list[Any], seen: set[Any]) -> tuple[list[Any], list[Any]]:
    """The nodes behind `waiting` that are not in `seen`, and the flat ones, whose slope is not followed."""
    found, flat = [], []
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            found.append(node)
            edges = node.next_functions
            if type(node).__name__ in _FLAT:
                flat.append(node)
                edges = edges[:1]
            for source, _ in edges:
                waiting.append(source)
    return found, flat


def _drop_zeros(results: tuple[Tensor | None, ...], incoming: Any) -> tuple[Tensor | None, None]:
    return results[0], None


class _WithZeros(torch.autograd.Function):
    """Returns its first argument. The others get gradients of zeros, as None would mark them as unused."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, *leaves: Tensor) -> Tensor:
        ctx.leaves = leaves
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, ...]:
        return gradient, *map(torch.zeros_like, ctx.leaves)
