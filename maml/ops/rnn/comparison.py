"""Compare the vendor's kernel with the time loop, before any gradient rests on it."""

import operator
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from maml import torch_private
from maml.errors import one_line
from maml.kernels.refusals import is_healthy, is_out_of_memory
from maml.ops.context import without_autocast
from maml.ops.rnn import time_loop, vendor
from maml.ops.rnn.layer import Layer, library_of, loop_again, run_kernel

# The answers of `fault_of`. They are facts about the machine, so all policies share them.
_faults: dict[tuple[Layer, str], tuple[str | None, bool]] = {}
# Float32 may be rounded to TF32 in one of the two.
_TOLERANCES = {torch.float64: 1e-8, torch.float32: 1e-2}


def fault_of(layer: Layer) -> tuple[str | None, bool]:
    """What is wrong with the kernel for such a layer, if anything, and whether its values are."""
    key = layer, (library := library_of(layer))
    if key not in _faults:
        if layer.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            return f"{library} cannot be compared with it while a CUDA graph is being captured", False
        sizes = [3, 3, 2, 1] if layer.packed else [3] * 4
        ways = vendor.Ways(
            partial(run_kernel, layer, sizes, False),
            partial(loop_again, layer, sizes),
            operator.call,
            lambda _: None,
        )
        try:
            with torch.inference_mode(False), torch.enable_grad(), torch_private.unintercepted():
                gap = _difference(ways, _trial_operands(layer, sizes), layer.autocast or layer.dtype)
            fault = None if gap is None else f"{library} differs from it by {gap:.2g}"
            _faults[key] = fault, fault is not None
        except RuntimeError as error:
            if is_out_of_memory(error) or not is_healthy(layer.device):
                raise
            _faults[key] = f"{library} failed ({one_line(error).split('. ')[0]})", False
    return _faults[key]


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


def _difference(ways: vendor.Ways, operands: Sequence[Tensor], dtype: torch.dtype) -> float | None:
    """How far the kernel's results or gradients are from the loop's, or None if rounding explains it."""
    with vendor.own_hooks(), without_autocast(operands[0].device):
        ours, theirs = (
            [*results, *torch.autograd.grad(sum(t.sin().sum() for t in results), operands)]  # type: ignore[arg-type]
            for results in (vendor.run(ways, operands), ways.loop(*operands))
        )
    gaps = []
    for a, b in zip(ours, theirs, strict=True):
        a, b = a.detach().double(), b.detach().double()
        gaps.append((a - b).norm() / (b.norm() + torch.finfo(dtype).tiny * b.numel() ** 0.5))
    gap = float(torch.stack(gaps).max())
    return None if gap <= _TOLERANCES.get(dtype, 0.1) else gap
