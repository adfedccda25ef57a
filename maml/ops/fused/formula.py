"""A formula as one autograd node that keeps only its inputs, and its gradient as another.

Each derivative is written once, in PyTorch's own operators. That code runs as it is, or fused by Inductor
once the policy finds that it recurs. Autograd follows it for a third derivative, and under a transform.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from maml import torch_private
from maml.ops.context import Chooser
from maml.ops.substitution import (
    gradient_possible,
    is_checkpointed_without_tangents,
    is_dense,
    is_dense_float,
    mapped_axis_first,
)

#: By device, the fewest elements for which a Function in Python repays its own time.
LARGE = {"cpu": 2**18, "cuda": 2**20}
# A first look, which must be quick, at the size that a task sees.
_FEWEST = 2**12
# A formula in blocks takes this share of its rows at a time. On a CPU, a block should also fit the cache.
_BLOCKS = {"cpu": 32, "cuda": 16}
_FEWEST_IN_A_BLOCK = {"cpu": 2**15, "cuda": 2**16}
_MOST_IN_A_BLOCK = {"cpu": 2**18, "cuda": 2**25}

Tensors = Sequence[Tensor | None]


@dataclass(frozen=True, eq=False)
class Formula:
    """Each function takes the operands, of which any but the first may be None, and then the constants."""

    name: str
    #: The result. Nothing differentiates this function, so it may call a stock kernel.
    value: Callable[..., Tensor]
    #: Takes the result's gradient `g` first. It gives a gradient for each operand that has one.
    first: Callable[..., Tensors]
    #: Takes a cotangent for each of those gradients, and `g`. It gives the gradients of `g` and the operands.
    second: Callable[..., Tensors]
    #: Whether to take the rows in blocks, so that no temporary has the first operand's size. All results,
    #: and all operands with two axes, must then have a row for each of its rows.
    in_blocks: bool = False


def is_large(x: Any, *others: Tensor | None) -> bool:
    """Whether `apply` takes these operands, or under one `vmap` the whole tensors behind them."""
    if not isinstance(x, Tensor) or x.numel() < _FEWEST:
        return False
    if not is_dense_float(x) or torch_private.fx_tracing():
        return False
    operands = [t for t in (x, *others) if t is not None]
    if torch_private.transforms_active() and (kinds := torch_private.transform_kinds()):
        if kinds != ["Vmap"] or not all(map(is_dense, operands)):
            return False
        operands = [torch.func.debug_unwrap(t, recurse=False) for t in operands]
    whole = operands[0]
    return (
        whole.numel() >= LARGE.get(whole.device.type, float("inf"))
        and whole.dtype.itemsize > 1
        and torch_private.have_plain_memory(*operands)
        and all(t.device == whole.device for t in operands)
        and torch.is_grad_enabled()
        and any(t.requires_grad for t in operands)
        and gradient_possible(*operands)
        and (not torch_private.forward_mode_active() or is_checkpointed_without_tangents(*operands))
    )


def with_tasks_first(function: Callable[..., Tensor], x: Tensor, *others: Tensor | None) -> Tensor:
    """Call `function` outside the `vmap` that may be running, with its mapped axis first in every tensor."""
    level = torch_private.vmap_level() if torch_private.transforms_active() else None
    if level is None:
        return function(x, *others)
    found = [(t, None) if t is None else torch_private.unwrap_batched(t, level) for t in (x, *others)]
    tasks = next((t.shape[axis] for t, axis in found if t is not None and axis is not None), None)
    with torch_private.outside_transform():
        if tasks is None:
            return function(x, *others)
        result = function(*(t if t is None else mapped_axis_first(t, axis, tasks) for t, axis in found))
    return torch_private.wrap_batched(result, 0, level)


def apply(chooser: Chooser, formula: Formula, operands: Tensors, *constants: Any) -> Tensor:
    chooser.note(formula.name, "closed-form derivatives, from its inputs alone")
    return _Value.apply(*operands, _Bound(chooser, formula, constants))  # type: ignore[no-any-return]


def is_followed() -> bool:
    """Whether a formula's operators may be differentiated or mapped. If not, stock kernels may serve."""
    return torch.is_grad_enabled() or torch_private.transformed()


def may_overwrite() -> bool:
    """Whether a formula may work in place on its temporaries, as nothing records or differentiates it."""
    return torch_private.is_eager() and not torch.is_grad_enabled()


@dataclass(frozen=True)
class _Derivative:
    """One derivative with its constants. Equal ones share their compiled code."""

    function: Callable[..., Tensors]
    constants: tuple[Any, ...]
    #: The place of `g` among the arguments, if the results start with its gradient, or else of the operands.
    start: int

    def __call__(self, *tensors: Tensor | None) -> Tensors:
        results = self.function(*tensors, *self.constants)
        return [_like(r, t, tensors) for r, t in zip(results, tensors[self.start :], strict=False)]


def _like(gradient: Tensor | None, tensor: Tensor | None, arguments: Tensors) -> Tensor | None:
    """`gradient` as a tensor of its own, with the size and dtype of `tensor`."""
    if gradient is None or tensor is None:
        return None
    if gradient.shape != tensor.shape:
        gradient = gradient.sum_to_size(tensor.shape)
    return gradient.to(tensor.dtype, copy=any(gradient is argument for argument in arguments))


@dataclass(frozen=True)
class _Bound:
    """What the nodes keep beside tensors, as a backward pass may run on any thread."""

    chooser: Chooser
    formula: Formula
    constants: tuple[Any, ...]

    def value(self, *operands: Any) -> Tensor:
        def run(*tensors: Tensor | None) -> Tensors:
            return [self.formula.value(*tensors, *self.constants)]

        (y,) = _by_blocks(run, run, self._blocks(operands, operands[0], lean=True))
        assert y is not None
        return y.clone() if torch_private.is_view(y) else y  # A Function's view could not be written to.

    def derivative(self, order: str, start: int, x: Tensor, *tensors: Tensor | None) -> Tensors:
        plain = _Derivative(getattr(self.formula, order), self.constants, start)
        if is_followed():
            return plain(*tensors)
        blocks = self._blocks(tensors, x, lean=order == "first")
        fused = self.chooser.fused(f"{order} derivative of {self.formula.name}", plain, blocks[0], x.numel())
        return _by_blocks(fused, plain, blocks)

    def _blocks(self, tensors: Tensors, x: Tensor, lean: bool) -> list[Tensors]:
        """A `lean` pass has one temporary unless it widens `x`, so a CPU's blocks need only fit its cache."""
        if not self.formula.in_blocks:
            return [tensors]
        kind = x.device.type
        share = x.numel() if lean and x.is_cpu and x.itemsize >= 4 else x.numel() // _BLOCKS[kind]
        size = min(max(share, _FEWEST_IN_A_BLOCK[kind]), _MOST_IN_A_BLOCK[kind])
        # A power of two, so that sequences of many lengths share their blocks' compiled code.
        rows = 1 << max(size // x.shape[1], 1).bit_length() - 1
        count = -(-len(x) // rows)
        parts = [t.split(rows) if t is not None and t.ndim == 2 else [t] * count for t in tensors]
        return list(zip(*parts, strict=True))


def _by_blocks(run: Callable[..., Tensors], run_last: Callable[..., Tensors], blocks: list[Any]) -> Tensors:
    """The blocks' results, joined. `run_last` takes a last block that is smaller than the others."""
    if len(blocks) == 1:
        return run(*blocks[0])
    sizes = [len(block[0]) for block in blocks]
    results: list[Any] = []
    for index, block in enumerate(blocks):
        parts: Any = (run if sizes[index] == sizes[0] else run_last)(*block)
        if not results:
            results = [part.new_empty(sum(sizes), part.shape[1]) for part in parts]
            places = [result.split(sizes) for result in results]
        for place in places:
            place[index].copy_(parts[0])
            parts = parts[1:]  # Free it before the next block needs the memory.
    return results


class _Value(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        *operands, ctx.bound = arguments
        ctx.save_for_backward(*operands)
        return ctx.bound.value(*operands)  # type: ignore[no-any-return]

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> Any:
        operands = ctx.saved_tensors
        if torch.is_grad_enabled() and not torch_private.transformed():
            gradients = _Gradient.apply(g, *operands, ctx.bound)
        else:
            gradients = ctx.bound.derivative("first", 1, operands[0], g, *operands)
        return *gradients, *[None] * (len(operands) + 1 - len(gradients))


class _Gradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        *tensors, ctx.bound = arguments
        ctx.save_for_backward(*tensors)
        return tuple(ctx.bound.derivative("first", 1, tensors[1], *tensors))

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> Any:
        tensors = ctx.saved_tensors
        gradients = ctx.bound.derivative("second", len(cotangents), tensors[1], *cotangents, *tensors)
        return *gradients, *[None] * (len(tensors) + 1 - len(gradients))
