"""How close generated samples are to real ones, measured without a pretrained network.

The work is done in NumPy on the CPU, where it sorts several times faster than torch and is out of reach
of autocast and of the kernel policy.
"""

import math

import numpy as np
import torch
from torch import Tensor

from maml.errors import UserError
from maml.gan.quality_patches import blur, patch_pairs, scale_names

DIRECTIONS = 256
NEAR = 0.2
FAIR_SHARE = 0.25

_DIRECTIONS_AT_ONCE = 32


def distances(real: Tensor, fake: Tensor, generator: torch.Generator) -> dict[str, float]:
    """Sliced Wasserstein distances between two sets, whose counts may differ. Lower is better.

    "swd" is the headline. For images (samples, channels, height, width) it is the mean of "swd_28",
    "swd_14" and so on: the distances between patches at each scale of a Laplacian pyramid, in units of the
    real patches' standard deviation. For other data it is taken between whole samples, in their own units.
    All are NaN if a sample is not finite. Compare only scores taken at the same counts.
    """
    reals, fakes = _as_array("real", real), _as_array("fake", fake)
    if reals.shape[1:] != fakes.shape[1:]:
        raise UserError(f"Real samples have shape {reals.shape[1:]}, but generated ones {fakes.shape[1:]}.")
    random = _random(generator)
    scales = [f"swd_{name}" for name in scale_names(*reals.shape[2:])] if reals.ndim == 4 else []
    if not (np.isfinite(reals).all() and np.isfinite(fakes).all()):
        return dict.fromkeys(["swd", *scales], math.nan)
    # A diverging generator's samples can be finite and still overflow.
    with np.errstate(over="ignore", invalid="ignore"):
        if not scales:
            return {"swd": _sliced(reals.reshape(len(reals), -1), fakes.reshape(len(fakes), -1), random)}
        values = [_sliced(*pair, random) for pair in patch_pairs(reals, fakes, random)]
    return {"swd": sum(values) / len(values), **dict(zip(scales, values, strict=True))}


def mode_coverage(samples: Tensor, centres: Tensor) -> dict[str, float]:
    """How many of a mixture's "modes" are covered, and the share of samples within 0.2 of a centre.

    A mode is covered if at least a quarter of an equal share of the samples lie within 0.2 of it, and
    these are most of the samples that have it as their nearest centre. Without the second condition, an
    even haze over the 25 Gaussians would cover many of them, since a quarter of it is near a centre.
    """
    points, modes = _as_array("samples", samples), _as_array("centres", centres)
    if points.shape[1:] != modes.shape[1:]:
        raise UserError(f"The samples have shape {points.shape[1:]}, but the centres {modes.shape[1:]}.")
    if not np.isfinite(points).all():
        return {"modes_covered": math.nan, "modes": float(len(modes)), "near_a_mode": math.nan}
    flat = points.reshape(len(points), -1).astype(np.float64)
    gaps = np.stack([np.linalg.norm(flat - mode.ravel(), axis=1) for mode in modes])
    nearest, near = gaps.argmin(0), gaps.min(0) <= NEAR
    hits, around = (np.bincount(owners, minlength=len(modes)) for owners in (nearest[near], nearest))
    covered = (hits >= FAIR_SHARE * len(points) / len(modes)) & (2 * hits > around)
    return {
        "modes_covered": float(covered.sum()),
        "modes": float(len(modes)),
        "near_a_mode": float(near.mean()),
    }


def controls(real: Tensor, generator: torch.Generator) -> dict[str, Tensor]:
    """Three spoilt copies of `real`, on the CPU, that a useful generator must beat.

    "shuffled" has each pixel or coordinate shuffled across the set on its own. "blurred" is a Gaussian blur
    of 1/28 of an image's side, at least a pixel; other data gets noise of half its standard deviation.
    "collapsed" is one sample over and over.
    """
    reals, random = _as_array("real", real), _random(generator)
    if reals.ndim == 4:
        blurred = blur(reals, max(1, min(reals.shape[2:]) / 28))
    else:
        blurred = reals + reals.std(0) / 2 * random.standard_normal(reals.shape, np.float32)
    spoilt = {
        "shuffled": random.permuted(reals, axis=0),
        "blurred": blurred,
        "collapsed": reals[np.full(len(reals), random.integers(len(reals)))],
    }
    return {name: torch.from_numpy(samples) for name, samples in spoilt.items()}


def _sliced(first: np.ndarray, second: np.ndarray, random: np.random.Generator) -> float:
    """The mean, over random unit directions, of the exact Wasserstein-1 distance between the projections."""
    # Both quantile functions are constant between neighbouring edges, given in units of 1 / (n * m).
    n, m = len(first), len(second)
    edges = np.union1d(np.arange(n + 1) * m, np.arange(m + 1) * n)
    widths = (np.diff(edges) / (n * m)).astype(np.float32)
    total = 0.0
    for _ in range(DIRECTIONS // _DIRECTIONS_AT_ONCE):
        directions = random.standard_normal((_DIRECTIONS_AT_ONCE, first.shape[1]))
        directions = (directions / np.linalg.norm(directions, axis=1, keepdims=True)).astype(np.float32)
        a, b = directions @ first.T, directions @ second.T
        a.sort()
        b.sort()
        if n != m:
            a, b = a.take(edges[:-1] // m, axis=1), b.take(edges[:-1] // n, axis=1)
        total += float((np.abs(a - b) @ widths).sum())
    return total / DIRECTIONS


def _as_array(name: str, samples: Tensor) -> np.ndarray:
    if not isinstance(samples, Tensor) or not samples.ndim or not samples.numel():
        found = (
            f"one of shape {tuple(samples.shape)}" if isinstance(samples, Tensor) else type(samples).__name__
        )
        raise UserError(
            f"{name} must be a tensor with at least one sample along its first axis, not {found}."
        )
    return samples.detach().to("cpu", torch.float32).contiguous().numpy()


def _random(generator: torch.Generator) -> np.random.Generator:
    return np.random.default_rng(int(torch.randint(2**62, (), generator=generator, device=generator.device)))
