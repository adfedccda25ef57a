"""Let a first derivative through, and raise a clear error on the second."""

from typing import Any

import torch
from torch import Tensor

from maml import torch_private
from maml.errors import UserError


def first_order_only(tensor: Tensor, message: str, *, others_are_right: bool = False) -> Tensor:
    """`tensor`, with a gradient that raises `UserError(message)` if it is differentiated in turn.

    With `others_are_right`, that gradient may still be differentiated towards what `tensor` does not
    depend on. A tangent raises too.
    """
    return _Watch.apply(tensor, others_are_right, message)


class _Watch(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(tensor: Tensor, others_are_right: bool, message: str) -> Tensor:
        return tensor.view_as(tensor)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        tensor, others_are_right, ctx.message = inputs
        ctx.save_for_backward(tensor if others_are_right else None)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        if torch.is_grad_enabled():
            (towards,) = ctx.saved_tensors
            gradient = Refuse.apply(gradient, gradient if towards is None else towards, ctx.message)
        return gradient, None, None

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Tensor:
        raise UserError(ctx.message)


class Refuse(torch.autograd.Function):
    """Takes a tensor, some anchor tensors and a message, and returns a copy of the tensor.

    Differentiating the copy towards an anchor, or in forward mode, raises `UserError(message)`. With None
    for a message nothing is raised, and the copy is only tied to the anchors' graph.
    """

    generate_vmap_rule = True

    @staticmethod
    def forward(tensor: Tensor, *others: Any) -> Tensor:
        return tensor.clone()  # The caller may well change a gradient in place.

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.message, ctx.others = inputs[-1], len(inputs) - 1

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.message and any(torch_private.gradient_requested(node) for node, _ in ctx.next_functions[1:]):
            raise UserError(ctx.message)
        return gradient, *(None,) * ctx.others

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *others: Any) -> Tensor:
        if ctx.message:
            raise UserError(ctx.message)
        return tangent
