"""What an operator asks of its surroundings: the policy's choice, the wanted gradients, and autocast."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from maml.kernels.kernel import Kernel
from maml.kernels.shape import AttentionShape, ConvShape, Direction, Shape
from maml.torch_private import all_gradients_requested, gradient_requested

Pair = tuple[Tensor, Tensor] | None


class Call(Protocol):
    """An operator with its operands, on which the policy can run and compare that operator's kernels."""

    @property
    def operands(self) -> tuple[Tensor | None, ...]:
        """The two that kernels are told apart on come first."""

    def obstacle(self, kernel: Kernel) -> str | None:
        """Why the kernel cannot take this call, if it cannot."""

    def run(self, kernel: Kernel) -> Tensor: ...

    def trial(self, kernel: Kernel) -> Tensor:
        """Do the work that kernels are timed on, with no effect and no graph."""

    def results(self, kernel: Kernel) -> list[Tensor]:
        """All that a kernel computes for such a call, to compare it by. Each time the inputs are the same."""

    def exact(self, index: tuple[int, ...]) -> tuple[float, float]:
        """One element of a trial's result in float64, and the size of the terms that cancel in it."""


class Layer(Protocol):
    """The kernels for one convolution. Its node keeps this, as a backward pass may run on any thread."""

    @property
    def chooser(self) -> "Chooser": ...

    @property
    def shape(self) -> ConvShape: ...

    def run(
        self, direction: Direction, a: Tensor, b: Tensor, bias: Tensor | None = None, pair: Pair = None
    ) -> Tensor:
        """One direction, with no graph. With a second `pair` of operands, that pair's result is added."""

    def gradients(self, y: Tensor, x: Tensor, w: Tensor, bias: bool = False) -> tuple[Any, ...]:
        """The input gradient from `y` and `w`, the weight's from `x` and `y`, and the bias's or None."""


class Chooser(Protocol):
    """The part of a policy that operators ask for kernels."""

    #: Whether float32 means float32, whatever cuDNN is allowed.
    exact: bool

    def layer(self, shape: ConvShape) -> Layer:
        """The kernels for this shape, under the present flags."""

    def may_fuse(self, device: torch.device) -> bool:
        """Whether `fuse` considers fused kernels just now, so that their layout is worth having."""

    def fuse(self, shape: Shape, call: Call) -> Tensor:
        """Pick one kernel for an operator and its derivatives, and run the call with it."""

    def fused(
        self, name: str, plain: Callable[..., Any], tensors: Sequence[Tensor | None], elements: int
    ) -> Callable[..., Any]:
        """`plain`, or Inductor's code for it, for tensors laid out like these. `elements` sizes the work."""

    def attention(self, shape: AttentionShape, operands: tuple[Tensor | None, ...]) -> tuple[Tensor, ...]:
        """Pick a kernel for attention's second derivative, and run it."""

    def expects_second_order(self) -> bool:
        """Whether the library runs this forward pass for a second derivative."""

    def launch_rnn(self, launch: Callable[[], Any]) -> Any:
        """Call `launch`, which runs cuDNN's RNN in either direction, without TF32 if this call is exact."""

    def note(self, subject: str, remark: str, *, warn: bool = False, advice: str | None = None) -> None:
        """Count a line in the report. With `warn`, also warn the first time.

        A slow path comes with `advice`, which says what the user may try, or is empty.
        """


def requested(ctx: Any, index: int) -> bool:
    """Whether the gradient of argument `index` is wanted. No argument before it may be a non-tensor.

    `needs_input_grad` only mirrors `requires_grad`, so it stays true for the weights while
    `autograd.grad` is differentiating with respect to the input alone.
    """
    return ctx.needs_input_grad[index] and (
        all_gradients_requested() or gradient_requested(ctx.next_functions[index][0])
    )


def requested_of(ctx: Any, count: int) -> Sequence[bool]:
    """`requested` for each of the first `count` arguments. Only the last may be None."""
    needs: Sequence[bool] = ctx.needs_input_grad[:count]
    if all_gradients_requested():
        return needs
    edges = ctx.next_functions
    return [needs[i] and gradient_requested(edges[i][0]) for i in range(count)]


def own_hooks() -> saved_tensors_hooks:
    """These hide what a graph saves from an activation checkpoint, a memory count or any other hooks."""
    return saved_tensors_hooks(lambda tensor: tensor.detach(), lambda tensor: tensor)


def autocast_enabled(device: torch.device) -> bool:
    kind = autocast_type(device)
    return kind is not None and torch.is_autocast_enabled(kind)


@cache
def autocast_type(device: torch.device) -> str | None:
    return device.type if torch.amp.is_autocast_available(device.type) else None


def without_autocast(device: torch.device) -> AbstractContextManager[Any]:
    return torch.autocast(device.type, enabled=False) if autocast_enabled(device) else nullcontext()


def to_autocast_dtype(first: Tensor, *others: Tensor | None) -> tuple[Any, ...]:
    """The tensors as autocast would hand them to a lower-precision operator."""
    tensors = (first, *others)
    if not autocast_enabled(first.device):
        return tensors
    dtype = torch.get_autocast_dtype(first.device.type)
    return tuple(
        t.to(dtype) if t is not None and t.is_floating_point() and t.dtype != torch.float64 else t
        for t in tensors
    )
