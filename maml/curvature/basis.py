"""Arithmetic on rows of millions of numbers.

Columns are taken a stretch at a time. That keeps a stretch in the cache, bounds the scratch memory, and
lets float64 add up the sums, which float32 gets wrong in the fourth digit at this length. Matrix-vector
products are used throughout, because PyTorch may round matrix-matrix products to TF32.
"""

from collections.abc import Iterator
from math import sqrt

import torch
from torch import Tensor

_CPU_STRETCH = 2**16
_GPU_STRETCH = 2**22


def overlaps(basis: Tensor, rows: Tensor) -> Tensor:
    """`rows @ basis.T`, in float64 on the CPU."""
    with torch.autocast(basis.device.type, enabled=False):
        parts = [torch.mv(known, row) for known, block in _stretches(basis, rows) for row in block]
    return torch.stack(parts).cpu().double().view(-1, len(rows), len(basis)).sum(0)


def norm(row: Tensor) -> float:
    parts = [torch.linalg.vector_norm(part) for (part,) in _stretches(row)]
    return sqrt(float(torch.stack(parts).cpu().double().square().sum()))


def project_out(basis: Tensor, rows: Tensor) -> Tensor:
    """Take from `rows` their parts along an orthonormal `basis`, and return the coefficients."""
    coefficients = overlaps(basis, rows)
    factors = coefficients.to(basis).unbind()
    for known, block in _stretches(basis, rows):
        for row, factor in zip(block, factors, strict=True):
            row.addmv_(known.T, factor, alpha=-1)
    return coefficients


def combine(basis: Tensor, coefficients: Tensor, out: Tensor) -> Tensor:
    """`out = coefficients @ basis`, where `out` may be rows of `basis`."""
    factors = coefficients.to(basis).contiguous().unbind()
    with torch.autocast(basis.device.type, enabled=False):
        for known, block in _stretches(basis, out):
            block.copy_(torch.stack([torch.mv(known.T, factor) for factor in factors]))
    return out


def signs(rows: Tensor, generator: torch.Generator) -> Tensor:
    """Fill `rows` with ±1: the same on any device, and eight from each random number."""
    bits = torch.arange(256, device=rows.device)[:, None] >> torch.arange(8, device=rows.device)
    table = (1 - 2 * (bits & 1)).to(rows.dtype)
    for row in rows:
        picks = torch.randint(256, (-(-len(row) // 8),), generator=generator, device="cpu")
        row.copy_(table.index_select(0, picks.to(rows.device)).flatten()[: len(row)])
    return rows


def _stretches(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    length = _CPU_STRETCH if tensors[0].is_cpu else _GPU_STRETCH
    return zip(*(tensor.split(length, dim=-1) for tensor in tensors), strict=True)
