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


class _Guard(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Tensor:
        raise UserError(ctx.message)


class _Watch(_Guard):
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
            gradient = _Refuse.apply(gradient, *ctx.saved_tensors, ctx.message)
        return gradient, None, None


class _Refuse(_Guard):
    @staticmethod
    def forward(gradient: Tensor, towards: Tensor | None, message: str) -> Tensor:
        return gradient.clone()  # The caller may well change a gradient in place.

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.always, ctx.message = inputs[1] is None, inputs[2]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        if ctx.always or torch_private.gradient_requested(ctx.next_functions[1][0]):
            raise UserError(ctx.message)
        return gradient, None, None
