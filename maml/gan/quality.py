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
    """Measure the sliced Wasserstein distance between two sets of samples. Lower is better.

    Both sets are projected on 256 random unit directions, and the exact Wasserstein-1 distances between the
    projections are averaged. Compare only scores that were taken at the same counts and image sizes.

    Images, of shape (samples, channels, height, width), are compared by 7x7 patches at each scale of a
    Laplacian pyramid, which halves them for as long as a patch fits. Each set gives about 32,768 patches a
    scale, or all that it has, over all channels, from every image and from the same places. Both are divided
    by the real set's standard deviation at that scale, as normalising each by its own would hide lost
    contrast. Other samples are compared whole, in their own units.

    Args:
        real, fake: Samples of one shape, along the first axis. Their counts may differ.
        generator: The source of the random directions and places.

    Returns:
        A dict with the distance under "swd". For images, that is the mean of the distances at each scale,
        which are under "swd_28", "swd_14" and so on. All are NaN if a sample is not finite.

    Example:
        >>> import torch
        >>> from maml.gan.quality import distances
        >>> real = torch.randn(100, 1)
        >>> round(distances(real, real + 2, torch.Generator())["swd"], 3)
        2.0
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
    """Count the modes of a mixture that some samples cover.

    A mode is covered if at least a quarter of an equal share of the samples lie within 0.2 of it, and
    these are most of the samples that have it as their nearest centre. Without the second condition, an
    even haze over the 25 Gaussians would cover many of them, since a quarter of it is near a centre.

    Args:
        samples: Points along the first axis.
        centres: The centres of the modes, in the same form.

    Returns:
        A dict with the numbers of "modes_covered" and of "modes", and under "near_a_mode" the share of the
        samples within 0.2 of a centre.

    Example:
        >>> import torch
        >>> from maml.gan.quality import mode_coverage
        >>> mode_coverage(torch.tensor([[0.0], [0.1], [0.1], [0.5]]), centres=torch.tensor([[0.0], [2.0]]))
        {'modes_covered': 1.0, 'modes': 2.0, 'near_a_mode': 0.75}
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
    """Make three spoilt copies of real samples, whose `distances` a useful generator must beat.

    Args:
        real: Samples along the first axis.
        generator: The source of random numbers.

    Returns:
        A dict of tensors on the CPU. "shuffled" has each pixel or coordinate shuffled across the set on its
        own. "blurred" has a Gaussian blur whose standard deviation is 1/28 of an image's side, and at least
        a pixel. Other data gets noise of half its standard deviation there. "collapsed" is one sample over
        and over.

    Example:
        >>> import torch
        >>> from maml.gan.quality import controls
        >>> spoilt = controls(torch.arange(10.0)[:, None], torch.Generator())
        >>> {name: len(samples.unique()) for name, samples in spoilt.items()}
        {'shuffled': 10, 'blurred': 10, 'collapsed': 1}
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
