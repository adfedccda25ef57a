"""Which gradients a backward pass was really asked for."""

from typing import Any

from maml import torch_private


def requested(ctx: Any, index: int) -> bool:
    """Whether the gradient of argument `index` is wanted. No argument before it may be a non-tensor.

    `needs_input_grad` only mirrors `requires_grad`, so it stays true for the weights while
    `autograd.grad` is differentiating with respect to the input alone.
    """
    return ctx.needs_input_grad[index] and torch_private.gradient_requested(ctx.next_functions[index][0])


def requested_of(ctx: Any, count: int) -> list[bool]:
    """`requested` for each of the first `count` arguments. Only the last may be None."""
    edges, needs = ctx.next_functions, ctx.needs_input_grad
    return [needs[i] and torch_private.gradient_requested(edges[i][0]) for i in range(count)]
