"""Run a function on blocks of rows, and keep nothing from inside a block for its derivatives.

The derivative of a function that works block by block works block by block too. So one autograd Function
serves every order and mode: each of its rules calls it again, on a function that recomputes one block and
differentiates that. Only operands are saved, and one block's graph is alive at a time.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from maml import torch_private
from maml.ops.context import own_hooks, requested_of, without_autocast
from maml.ops.substitution import mapped_axis_first
from maml.trees import recordable, recording

# Takes the number of a block's first row, and the operands. Gives that block's part of each result.
BlockFunction = Callable[[int, Sequence[Tensor]], Sequence[Tensor]]


@dataclass(frozen=True)
class Blocks:
    """Rows are the last axis but one. All operands and results have the same number of axes.

    `function` must draw no random numbers, and must take further leading axes, which is how it is mapped.
    """

    function: BlockFunction
    rows: int
    # The rows in a block, for these operands. Under `vmap` it is asked about the whole batch.
    height: Callable[[Sequence[Tensor]], int]
    # An operand is cut into rows, or shown whole to each block. A result is joined from rows, or summed.
    cut: tuple[bool, ...]
    joined: tuple[bool, ...]


def blockwise(blocks: Blocks, *operands: Tensor) -> tuple[Tensor, ...]:
    """The results of `blocks.function` for all rows, differentiable to any order."""
    levels = [torch_private.old_vmap_level(t) for t in operands]
    if not (level := max(levels)):
        return _Blockwise.apply(*operands, blocks)  # type: ignore[no-any-return]
    # Autograd's older `vmap` asks a Function for no rule, and would lose its graph.
    axes = [0 if own == level else None for own in levels]
    wholes = [
        t if axis is None else torch_private.unwrap_old_batched(t, level)
        for t, axis in zip(operands, axes, strict=True)
    ]
    results = _mapped(blocks, wholes, axes, wholes[levels.index(level)].shape[0])
    return tuple(torch_private.wrap_old_batched(result, 0, level) for result in results)


def pulled_back(blocks: Blocks, wanted: list[int], given: list[int]) -> Blocks:
    """What gives the `wanted` operands' gradients, from the operands and the `given` results' gradients."""
    return replace(
        blocks,
        function=partial(_pull_back, blocks.function, wanted, given),
        cut=(*blocks.cut, *(blocks.joined[place] for place in given)),
        joined=tuple(blocks.cut[place] for place in wanted),
    )


def _mapped(
    blocks: Blocks, operands: Sequence[Tensor], axes: Sequence[int | None], count: int
) -> tuple[Tensor, ...]:
    return blockwise(blocks, *map(partial(mapped_axis_first, count=count), operands, axes))


class _Blockwise(torch.autograd.Function):
    """Takes the operands, and then their `Blocks`."""

    @staticmethod
    def forward(*inputs: Any) -> tuple[Tensor, ...]:
        *operands, blocks = inputs
        with torch_private.unintercepted(), without_autocast(operands[0].device), _graphs_kept_private():
            return _run(blocks, [operand.detach() for operand in operands])

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        *operands, ctx.blocks = inputs
        ctx.save_for_backward(*operands)
        ctx.save_for_forward(*operands)
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        blocks, operands = ctx.blocks, ctx.saved_tensors
        wanted = [place for place, asked in enumerate(requested_of(ctx, len(operands))) if asked]
        given = {place: gradient for place, gradient in enumerate(gradients) if gradient is not None}
        found = {}
        if wanted and given:
            derivative = pulled_back(blocks, wanted, list(given))
            found = dict(zip(wanted, blockwise(derivative, *operands, *given.values()), strict=True))
        return tuple(map(found.get, range(len(operands) + 1)))

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> tuple[Tensor, ...]:
        blocks = ctx.blocks
        given = {place: tangent for place, tangent in enumerate(tangents) if tangent is not None}
        derivative = replace(
            blocks,
            function=partial(_push_forward, blocks.function, list(given)),
            cut=(*blocks.cut, *(blocks.cut[place] for place in given)),
        )
        # PyTorch turns tangents off in here, also those of an enclosing `jvp`, which would lose a term.
        with torch_private.forward_mode_on():
            operands = [unpack_dual(operand).primal for operand in ctx.saved_tensors]
            return blockwise(derivative, *operands, *given.values())

    @staticmethod
    def vmap(info: Any, axes: Any, *inputs: Any) -> tuple[tuple[Tensor, ...], int]:
        return _mapped(inputs[-1], inputs[:-1], axes[:-1], info.batch_size), 0


def _run(blocks: Blocks, operands: list[Tensor]) -> tuple[Tensor, ...]:
    height = blocks.height(operands)
    results: list[Tensor] = []
    # Last first: where later blocks are larger, as in causal attention, the others then fit in their memory.
    for start in reversed(range(0, blocks.rows, height)):
        rows = slice(start, start + height)
        block = [t[..., rows, :] if cut else t for t, cut in zip(operands, blocks.cut, strict=True)]
        parts = blocks.function(start, block)
        results = results or [
            part.new_zeros(*part.shape[:-2], blocks.rows if joined else part.shape[-2], part.shape[-1])
            for part, joined in zip(parts, blocks.joined, strict=True)
        ]
        for result, part, joined in zip(results, parts, blocks.joined, strict=True):
            (result[..., rows, :] if joined else result).add_(part)
    return tuple(results)


@contextmanager
def _graphs_kept_private() -> Iterator[None]:
    """Hide a block's graph from the hooks of a checkpoint or a memory count, which would take it as saved."""
    with ExitStack() as stack:
        with suppress(RuntimeError):  # `torch.func.grad` forbids hooks, so there are none to hide from.
            stack.enter_context(own_hooks())
        yield


# These two use plain autograd, since `torch.func` refuses to run under hooks and forward mode does not nest.
def _pull_back(
    function: BlockFunction, wanted: list[int], given: list[int], start: int, block: Sequence[Tensor]
) -> Sequence[Tensor]:
    """Gradients of the `wanted` operands. `block` ends with those of the `given` results."""
    with recording():
        block = recordable(block)
        operands, gradients = block[: -len(given)], block[-len(given) :]
        variables, results = _recorded(function, wanted, start, operands)
        return _gradients([results[place] for place in given], variables, gradients, _is_recorded(block))


def _push_forward(
    function: BlockFunction, given: list[int], start: int, block: Sequence[Tensor]
) -> Sequence[Tensor]:
    """Tangents of the results. `block` ends with those of the `given` operands."""
    with recording():
        block = recordable(block)
        operands, tangents = block[: -len(given)], block[-len(given) :]
        variables, results = _recorded(function, given, start, operands)
        # A gradient is linear in the incoming one, so its derivative by that is the Jacobian itself.
        incoming = [torch.zeros_like(result, requires_grad=True) for result in results]
        return _gradients(
            _gradients(results, variables, incoming, True), incoming, tangents, _is_recorded(block)
        )


def _is_recorded(block: Sequence[Tensor]) -> bool:
    """Whether a higher derivative is being taken of this block. `forward` has detached everything else."""
    return any(tensor.requires_grad for tensor in block)


def _recorded(
    function: BlockFunction, places: list[int], start: int, operands: Sequence[Tensor]
) -> tuple[list[Tensor], Sequence[Tensor]]:
    """The operands at `places` as variables, and the results with their graph."""
    tracked = [
        t.detach().requires_grad_() if place in places and not t.requires_grad else t
        for place, t in enumerate(operands)
    ]
    return [tracked[place] for place in places], function(start, tracked)


def _gradients(
    results: Sequence[Tensor], variables: list[Tensor], incoming: Sequence[Tensor], create_graph: bool
) -> Sequence[Tensor]:
    """Zeros where nothing depends on a variable, as the gradient of attention's values does not on them."""
    live = [place for place, result in enumerate(results) if result.requires_grad]
    found: Sequence[Tensor | None] = [None] * len(variables)
    if live:
        outputs, weights = [results[place] for place in live], [incoming[place] for place in live]
        found = torch.autograd.grad(outputs, variables, weights, create_graph=create_graph, allow_unused=True)
    return [torch.zeros_like(v) if g is None else g for g, v in zip(found, variables, strict=True)]
