"""Warn or refuse when a second derivative is taken of a norm at a zero vector, its non-smooth point.

Zeros are added to the norm. They change no derivative, and only notice what passes by.
"""

import threading
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor

from maml import torch_private
from maml.errors import UserError
from maml.ops.context import Chooser
from maml.ops.substitution import mapped_axis_first
from maml.torch_private import any_of, nodes_behind

AT_ZERO = (
    "a second derivative was taken at a zero vector, where the norm is not smooth, so its curvature there is "
    "left out. A plain square such as norm ** 2 is right. Write any other function of it in terms of "
    "x.square().sum(), or add a small number under the root"
)

_looking = threading.local()


@dataclass(eq=False)
class NormCall:
    """One call of a norm, and what became of its result."""

    chooser: Chooser
    name: str
    squared: bool = False
    used_otherwise: bool = False
    # Forward mode takes both derivatives at the norm itself, before its use is known.
    taken_in_advance: bool = False

    def note_other_use(self) -> None:
        self.used_otherwise = True
        if self.taken_in_advance:
            self.refuse()

    def judge(self, slope: Tensor, moving: Tensor) -> None:
        """With a slope in the norm, no second derivative exists. Without one it may, and ours is wrong."""
        if getattr(_looking, "ahead", False) or not any_of(moving):
            return
        if any_of(moving & (slope != 0)):
            self.chooser.note(self.name, AT_ZERO, warn=True)
        elif _curvature_lost(self, slope, moving):
            self.refuse()

    def refuse(self) -> NoReturn:
        raise UserError(f"{self.name}: {AT_ZERO}.")


def watched(norm: Tensor, zero: Tensor, probe: Tensor, origin: NormCall) -> Tensor:
    """`norm`, watched where `zero`. `probe` is an uneven sum over each vector, so it moves if that does."""
    # Its value marks the zero vectors, and it is constant elsewhere.
    probe = torch.where(zero, probe - probe.detach() + 1, 0).to(norm.dtype)
    return norm + _Watch.apply(probe, origin)  # type: ignore[no-any-return]


class _Watch(torch.autograd.Function):
    """Puts an `_Alarm` into its first derivative."""

    @staticmethod
    def forward(probe: Tensor, origin: NormCall) -> Tensor:
        return torch.zeros_like(probe)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        probe, ctx.origin = inputs
        ctx.save_for_backward(probe, output)
        ctx.save_for_forward(probe)

    @staticmethod
    def backward(ctx: Any, slope: Tensor) -> tuple[Tensor | None, None]:
        if not torch.is_grad_enabled() and not torch_private.forward_mode_active():
            return None, None
        probe, _ = ctx.saved_tensors
        return _Alarm.apply(probe, slope, ctx.origin, False), None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, _: None) -> Tensor:
        (probe,) = ctx.saved_tensors
        return _Alarm.apply(probe, tangent, ctx.origin, True)

    @staticmethod
    def vmap(info: Any, axes: Any, probe: Tensor, origin: NormCall) -> tuple[Tensor, int]:
        return _Watch.apply(probe, origin), axes[0]


class _Alarm(torch.autograd.Function):
    """Zeros in a first derivative. `first` is the gradient or the tangent that met the norm."""

    @staticmethod
    def forward(probe: Tensor, first: Tensor, origin: NormCall, is_tangent: bool) -> Tensor:
        return torch.zeros_like(probe)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _, first, ctx.norm, ctx.is_tangent = inputs  # Not `origin`, by which a `_Watch` is recognised.
        ctx.save_for_backward(first)
        ctx.save_for_forward(first)

    @staticmethod
    def backward(ctx: Any, direction: Tensor) -> tuple[None, ...]:
        origin, (first,) = ctx.norm, ctx.saved_tensors
        if ctx.needs_input_grad[0] and torch_private.gradient_requested(ctx.next_functions[0][0]):
            if not ctx.is_tangent:
                origin.judge(first, direction != 0)
            elif origin.used_otherwise and any_of(first):
                origin.refuse()
        return (None,) * 4

    @staticmethod
    def jvp(ctx: Any, direction: Tensor, *_: Any) -> Tensor:
        origin, (first,) = ctx.norm, ctx.saved_tensors
        if ctx.is_tangent:
            origin.taken_in_advance |= any_of((first != 0) & (direction != 0))
        else:
            origin.judge(first, direction != 0)
        return torch.zeros_like(direction)

    @staticmethod
    def vmap(info: Any, axes: Any, *inputs: Any) -> tuple[Tensor, int]:
        tensors = [mapped_axis_first(inputs[i], axes[i], info.batch_size) for i in (0, 1)]
        return _Alarm.apply(*tensors, *inputs[2:]), 0


def _curvature_lost(origin: NormCall, slope: Tensor, moving: Tensor) -> bool:
    """Whether the loss may have a curvature in the norm of a zero vector that moves."""
    if origin.squared and not origin.used_otherwise:
        return False
    if torch_private.transformed():  # Autograd cannot be asked from in here.
        return True
    if not slope.requires_grad:
        return False
    # A slope of zero is what both cos(norm) and a masked-out norm have. Its derivative tells them apart.
    _looking.ahead = True  # Or each norm on the way would look ahead in its turn.
    try:
        watches = [node.saved_tensors for node in _watches_behind(slope)]
        if not watches:
            return False
        zeros, norms = zip(*watches, strict=True)
        weights = moving * (2 + uneven(slope))
        bends = torch.autograd.grad(slope, norms, weights, retain_graph=True, materialize_grads=True)
    except RuntimeError:  # Part of that graph is freed, or has no derivative.
        return True
    finally:
        _looking.ahead = False
    return any(any_of((zero != 0) & (bend != 0)) for zero, bend in zip(zeros, bends, strict=True))


def _watches_behind(tensor: Tensor) -> list[Any]:
    """The watches of all norms behind `tensor`, since a product of two has its curvature between them."""
    return [node for node in nodes_behind([tensor]) if isinstance(getattr(node, "origin", None), NormCall)]


def uneven(like: Tensor) -> Tensor:
    """Weights with no pattern, so that no likely sum cancels. They draw on no random stream."""
    # Not `arange`, whose plain tensor a subclass such as DTensor would refuse to meet.
    places = like.new_ones(like.numel(), dtype=torch.int64).cumsum(0)
    return places.float().cos().to(like.dtype).view(like.shape)
