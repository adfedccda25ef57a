"""How close generated samples are to real ones, measured without a pretrained network.

The work is done in NumPy on the CPU, where it sorts several times faster than torch and is out of reach
of autocast and of the kernel policy. Images are compared by patches from each scale of a Laplacian pyramid,
after Karras et al. (2018). Its filters are separable: one small matrix for the rows, and one for the columns.
"""

import math
from collections.abc import Callable, Iterator

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor

from maml.errors import UserError

DIRECTIONS = 256
NEAR = 0.2
FAIR_SHARE = 0.25
PATCH = 7
PATCHES = 2**15

_DIRECTIONS_AT_ONCE = 32
_BINOMIAL = np.array([1, 4, 6, 4, 1]) / 16
# Below this share of the images' own spread, a scale holds only rounding errors.
_FLAT = 1e-3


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
    scales = [f"swd_{name}" for name in _scale_names(*reals.shape[2:])] if reals.ndim == 4 else []
    if not (np.isfinite(reals).all() and np.isfinite(fakes).all()):
        return dict.fromkeys(["swd", *scales], math.nan)
    # A diverging generator's samples can be finite and still overflow.
    with np.errstate(over="ignore", invalid="ignore"):
        if not scales:
            return {"swd": _sliced(reals.reshape(len(reals), -1), fakes.reshape(len(fakes), -1), random)}
        values = [_sliced(*pair, random) for pair in _patch_pairs(reals, fakes, random)]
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
        blurred = _blur(reals, max(1, min(reals.shape[2:]) / 28))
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


def _scale_names(height: int, width: int) -> list[int]:
    """The shorter side at each scale. Images are halved for as long as a patch still fits."""
    sides = [min(height, width)]
    while (half := math.ceil(sides[-1] / 2)) >= PATCH:
        sides.append(half)
    return sides


def pyramid(images: np.ndarray) -> Iterator[np.ndarray]:
    """The detail that each halving loses, finest first, and then the small image that is left."""
    for _ in _scale_names(*images.shape[2:])[1:]:
        height, width = images.shape[2:]
        smaller = _apply(images, *(_filter(length, _BINOMIAL)[::2] for length in (height, width)))
        yield images - _apply(
            smaller, *(2 * _filter(length, _BINOMIAL)[:, ::2] for length in (height, width))
        )
        images = smaller
    yield images


def _patch_pairs(
    real: np.ndarray, fake: np.ndarray, random: np.random.Generator
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Flat patches of both sets at each scale, in units of the real set's standard deviation there.

    Scaling each set by its own deviation, as the paper does, would hide lost contrast and much of a blur.
    """
    spread = _deviation(real)
    for reals, fakes in zip(pyramid(real), pyramid(fake), strict=True):
        unit = max(_deviation(reals), _FLAT * spread) or 1.0
        take = _patch_taker(reals.shape[2], reals.shape[3], random)
        yield take(reals) / unit, take(fakes) / unit


def _blur(images: np.ndarray, deviation: float) -> np.ndarray:
    reach = math.ceil(3 * deviation)
    taps = np.exp(-0.5 * (np.arange(-reach, reach + 1) / deviation) ** 2)
    return _apply(images, *(_filter(length, taps / taps.sum()) for length in images.shape[2:]))


def _patch_taker(height: int, width: int, random: np.random.Generator) -> Callable[[np.ndarray], np.ndarray]:
    window = (min(PATCH, height), min(PATCH, width))
    across = width - window[1] + 1
    # Both sets go round the same shuffled list of places, so that no difference comes from where we look.
    places = random.permutation((height - window[0] + 1) * across)

    def take(images: np.ndarray) -> np.ndarray:
        each = min(math.ceil(PATCHES / len(images)), len(places))
        patches = np.arange(len(images) * each)
        top, left = np.divmod(places[patches % len(places)], across)
        windows = sliding_window_view(images, window, axis=(2, 3))  # type: ignore[call-overload]
        return windows[patches // each, :, top, left].reshape(len(patches), -1)

    return take


def _deviation(images: np.ndarray) -> float:
    return math.sqrt(
        np.mean([images[:, channel].var(dtype=np.float64) for channel in range(images.shape[1])])
    )


def _filter(length: int, taps: np.ndarray) -> np.ndarray:
    """The matrix that correlates a line with `taps`, mirrored at its ends."""
    sources = sliding_window_view(np.pad(np.arange(length), len(taps) // 2, mode="reflect"), len(taps))
    matrix = np.zeros((length, length))
    np.add.at(matrix, (np.arange(length)[:, None], sources), taps[None].repeat(length, 0))
    return matrix


def _apply(images: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    return rows.astype(np.float32) @ images @ columns.T.astype(np.float32, order="C")
