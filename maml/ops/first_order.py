"""Let a first derivative through, and raise a clear error on the second."""

from typing import Any

import torch
from torch import Tensor

from maml.errors import UserError


def first_order_only(tensor: Tensor, message: str) -> Tensor:
    """`tensor`, with a gradient that raises `UserError(message)` if it is differentiated in turn."""
    return _Watch.apply(tensor, message)


class _Identity(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(tensor: Tensor, message: str) -> Tensor:
        return tensor.view_as(tensor)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.message = inputs[1]


class _Watch(_Identity):
    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _Refuse.apply(gradient, ctx.message) if torch.is_grad_enabled() else gradient, None


class _Refuse(_Identity):
    @staticmethod
    def forward(tensor: Tensor, message: str) -> Tensor:
        return tensor.clone()  # The caller may well change a gradient in place.

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        raise UserError(ctx.message)
