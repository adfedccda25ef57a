"""`grid_sample` as a weighted sum of gathered pixels."""

import math
from collections.abc import Callable
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from maml import torch_private
from maml.ops.substitution import by_formula

_CUBIC = -0.75  # The free parameter of Keys' cubic kernel, as PyTorch sets it.


def _padded(position: Tensor, size: int, padding: str, align_corners: bool) -> Tensor:
    if padding == "zeros":
        return position
    low, span = (0.0, size - 1) if align_corners else (-0.5, size)
    if padding == "reflection" and span:
        distance = (position - low).abs()
        turns = (distance.detach() / span).floor()
        rest = distance - turns * span
        position = low + torch.where(turns % 2 == 0, rest, span - rest)
    # Like the stock kernel, and unlike `clamp`, this has slope 0 on the border.
    return position.masked_fill(position <= 0, 0).masked_fill(position >= size - 1, size - 1)


def _cubic_weights(t: Tensor) -> list[Tensor]:
    near = [((_CUBIC + 2) * d - (_CUBIC + 3)) * d * d + 1 for d in (t, 1 - t)]
    far = [_CUBIC * (((d - 5) * d + 8) * d - 4) for d in (1 + t, 2 - t)]
    return [far[0], *near, far[1]]


def _taps(
    coordinate: Tensor, size: int, mode: str, padding: str, align_corners: bool
) -> list[tuple[Tensor, Tensor]]:
    """Along one axis, the index and the weight of each pixel that a sample reads."""
    position = (coordinate + 1) / 2 * (size - 1) if align_corners else ((coordinate + 1) * size - 1) / 2
    if mode != "bicubic":
        position = _padded(position, size, padding, align_corners)
    left = position.detach().floor()
    t = position - left
    if mode == "nearest":
        taps = [(position.detach().round(), 1 + 0 * t)]  # The grid's gradient is zero, not missing.
    elif mode == "bilinear":
        taps = [(left, 1 - t), (left + 1, t)]
    else:
        pixels = (_padded(left + step, size, padding, align_corners) for step in (-1, 0, 1, 2))
        taps = list(zip(pixels, _cubic_weights(t), strict=True))
    return [(i.long().clamp(0, size - 1), w.masked_fill((i < 0) | (i >= size), 0)) for i, w in taps]


def grid_sample(
    input: Tensor,
    grid: Tensor,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = None,
) -> Any:
    rank = input.ndim - 2
    if rank not in (2, 3) or grid.ndim != input.ndim or grid.shape[-1] != rank:
        return NotImplemented
    if grid.shape[0] != input.shape[0]:
        return NotImplemented
    modes = ("bilinear", "nearest", "bicubic") if rank == 2 else ("bilinear", "nearest")
    if mode not in modes or padding_mode not in ("zeros", "border", "reflection"):
        return NotImplemented
    sizes, pixels = input.shape[2:], input.flatten(2)
    coordinates = grid.flatten(1, -2).unsqueeze(1).unbind(-1)[::-1]  # A grid lists the last axis first.
    axes = [
        _taps(coordinate, size, mode, padding_mode, bool(align_corners))
        for coordinate, size in zip(coordinates, sizes, strict=True)
    ]
    total: Any = 0
    for corner in product(*axes):
        index: Any = sum(i * math.prod(sizes[axis + 1 :]) for axis, (i, _) in enumerate(corner))
        weight = math.prod(w for _, w in corner)
        total = total + weight * pixels.gather(2, index.expand(-1, input.shape[1], -1))
    return total.unflatten(2, grid.shape[1:-1])


_STOCK_HAS_SECOND_DERIVATIVE = torch.__version__ >= "2.14"


def _needed(input: Tensor, *args: Any, **kwargs: Any) -> bool:
    # The GPU's samplers have one too, but only the CPU's is tested against finite differences.
    stock_will_do = _STOCK_HAS_SECOND_DERIVATIVE and input.device.type == "cpu"
    return not stock_will_do or torch_private.forward_mode_active()


SUBSTITUTES: dict[Any, Callable[..., Any]] = {
    F.grid_sample: by_formula(F.grid_sample, grid_sample, needed=_needed)
}
