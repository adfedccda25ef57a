"""Compare the vendor's kernel with the time loop, before any gradient rests on it."""

import operator
from functools import partial

import torch
from torch import Tensor

from maml.kernels.comparison import Fault, Results, Tolerance, compare, compare_once
from maml.ops.context import own_hooks, without_autocast
from maml.ops.rnn import time_loop, vendor
from maml.ops.rnn.layer import Layer, library_of, loop_again, run_kernel

# The answers of `fault_of`. They are facts about the machine, so all policies share them.
_faults: dict[tuple[Layer, str], Fault | None] = {}
# Float32 may be rounded to TF32 in one of the two.
_TOLERANCES = {torch.float64: 1e-8, torch.float32: 1e-2}


def fault_of(layer: Layer) -> Fault | None:
    """What is wrong with the kernel for such a layer, if anything."""
    return compare_once(_faults, (layer, library_of(layer)), partial(_compare, layer))


def _compare(layer: Layer) -> Fault | None:
    tolerance = Tolerance(_TOLERANCES.get(layer.autocast or layer.dtype, 0.1))
    return compare(partial(_both, layer), "it", layer.device, tolerance)


def _trial_operands(layer: Layer, sizes: list[int]) -> list[Tensor]:
    """Seeded and short, as on a user's long sequences rounding alone can part two right results."""
    dense = (sizes[0], len(sizes)) if layer.batch_first else (len(sizes), sizes[0])
    widths = (layer.emitted, layer.hidden)[: layer.cell.states]
    shapes = [(*([sum(sizes)] if layer.packed else dense), layer.features)]
    shapes += [(layer.depth * layer.directions, sizes[0], width) for width in widths]
    generator, operands = torch.Generator().manual_seed(0), []
    for index, shape in enumerate([*shapes, *layer.all_shapes()]):
        t = torch.rand(shape, generator=generator, dtype=torch.float32, device="cpu")
        terms = 1 if index < len(shapes) else shape[-1]
        # Rounding would flip a rectifier whose input is near zero.
        t = t / terms if layer.cell is time_loop.RNN_RELU else (2 * t - 1) / terms**0.5
        operands.append(t.to(layer.device, layer.dtype).requires_grad_())
    return operands


def _both(layer: Layer) -> tuple[Results, Results]:
    """The kernel's results and gradients, and then the loop's."""
    sizes = [3, 3, 2, 1] if layer.packed else [3] * 4
    kernel, loop = partial(run_kernel, layer, sizes, False), partial(loop_again, layer, sizes)
    ways, operands = vendor.Ways(kernel, loop, operator.call, lambda _: None), _trial_operands(layer, sizes)
    with own_hooks(), without_autocast(layer.device):
        found, expected = (
            [*results, *torch.autograd.grad(sum(t.sin().sum() for t in results), operands)]  # type: ignore[arg-type]
            for results in (vendor.run(ways, operands), loop(*operands))
        )
    return found, expected
