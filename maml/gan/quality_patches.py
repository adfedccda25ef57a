"""Patches from each scale of a Laplacian pyramid, after Karras et al. (2018).

Images are float32 arrays (samples, channels, height, width). Every filter is separable, so it is one
small matrix applied to the rows and one to the columns.
"""

import math
from collections.abc import Callable, Iterator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

PATCH = 7
PATCHES = 2**15

_BINOMIAL = np.array([1, 4, 6, 4, 1]) / 16
# Below this share of the images' own spread, a scale holds only rounding errors.
_FLAT = 1e-3


def scale_names(height: int, width: int) -> list[int]:
    """The shorter side at each scale. Images are halved for as long as a patch still fits."""
    sides = [min(height, width)]
    while (half := math.ceil(sides[-1] / 2)) >= PATCH:
        sides.append(half)
    return sides


def pyramid(images: np.ndarray) -> Iterator[np.ndarray]:
    """The detail that each halving loses, finest first, and then the small image that is left."""
    for _ in scale_names(*images.shape[2:])[1:]:
        height, width = images.shape[2:]
        smaller = _apply(images, *(_filter(length, _BINOMIAL)[::2] for length in (height, width)))
        yield images - _apply(
            smaller, *(2 * _filter(length, _BINOMIAL)[:, ::2] for length in (height, width))
        )
        images = smaller
    yield images


def patch_pairs(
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


def blur(images: np.ndarray, deviation: float) -> np.ndarray:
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
