"""Load Triton on first use, and launch a kernel. Triton compiles it then, and keeps the code on disk."""

import importlib
from functools import cache
from time import perf_counter
from typing import Any

import torch
from torch import Tensor

from maml.errors import one_line
from maml.kernels.kernel import announce_compiling, off_the_clock, take_off_the_clock, why_not_by_address
from maml.kernels.refusals import BUILD_FAILED, is_out_of_memory
from maml.kernels.settings import float32_precisions
from maml.kernels.shape import ConvShape, Shape

# Older cards have no TF32, on which the kernels' float32 products rest.
_OLDEST_CARD = (8, 0)
# CUDA's limit for the first axis of a grid. The others take only 65535.
MOST_PROGRAMS = 2**31 - 1
# An index below this fits 32 bits, with room for a last tile that reaches past the end.
INT32_LIMIT = 2**31 - 2**16


def precision(shape: Shape) -> str:
    """Triton's default is plain TF32. "tf32x3" is as exact as float32, and still uses the tensor cores."""
    if shape.dtype != torch.float32:
        return "ieee"
    conv, matmul = float32_precisions(shape.device)
    return "tf32" if (conv if isinstance(shape, ConvShape) else matmul) == "tf32" else "tf32x3"


def describe(shape: Shape) -> str:
    return f"Triton, {precision(shape)}" if shape.dtype == torch.float32 else "Triton"


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def tile_side(needed: int) -> int:
    """A side is a power of two, and `tl.dot` takes none below 16."""
    return max(16, 1 << (needed - 1).bit_length())


def version() -> str | None:
    """Triton's version, or None if it cannot be loaded."""
    try:
        return str(importlib.import_module("triton").__version__)
    except Exception:  # A broken install can raise anything as it is imported.
        return None


def obstacle(*tensors: Tensor | None) -> str | None:
    """Why a Triton kernel cannot take these tensors, if it cannot. Asking loads Triton."""
    if reason := why_not_by_address("a Triton kernel", tensors):
        return reason
    device = next(tensor.device for tensor in tensors if tensor is not None)
    if device not in _missing:
        if torch.cuda.is_current_stream_capturing():
            return "Triton cannot be tried while a CUDA graph is captured"
        try:
            _missing[device] = _probe(device)
        except RuntimeError:
            return "memory ran out while Triton was tried"  # A later call tries again.
    return _missing[device]


# For each device that has been tried, why Triton does not work there.
_missing: dict[torch.device, str | None] = {}


@off_the_clock()
def _probe(device: torch.device) -> str | None:
    if torch.version.hip or torch.cuda.get_device_capability(device) < _OLDEST_CARD:
        return "the Triton kernels need an NVIDIA card of compute capability 8.0 or later"
    try:
        out = torch.zeros((), dtype=torch.float32, device=device)
        launch("probe", "store_one", device, (1,), out)
        return None if out.item() == 1 else "Triton's launches have no effect on this device"
    except ImportError as error:
        return f"the Triton kernels need Triton, which PyTorch's CUDA builds for Linux include: {error}"
    except Exception as error:  # A broken install can raise anything as it is imported.
        if isinstance(error, RuntimeError) and is_out_of_memory(error):
            raise
        return f"Triton, which needs a C compiler, does not work here: {one_line(error)[:200]}"


def launch(
    module: str, name: str, device: torch.device, grid: tuple[int, ...], *args: Any, **options: Any
) -> None:
    """Run the function `name` of `jit.<module>` on the device's current stream."""
    function, start, known = _jitted(module, name), perf_counter(), False
    try:
        # With an index below zero the current device stays, as it must for a tensor that has none.
        with torch.cuda.device(-1 if device.index is None else device.index):
            build = function[grid](*args, **options)
        known = build in _launched
        _launched.add(build)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise RuntimeError(
            f"{BUILD_FAILED} {name}: {type(error).__name__}: {one_line(error)[-300:]}"
        ) from error
    finally:
        if not known:  # A build's first launch is nearly all compiling or loading.
            take_off_the_clock(perf_counter() - start)


# Triton's interpreter has no builds, and gives None.
_launched: set[object] = {None}


@cache
@off_the_clock()
def _jitted(module: str, name: str) -> Any:
    function = getattr(importlib.import_module(f"{__package__}.jit.{module}"), name)
    announce_compiling("GPU")
    return function
