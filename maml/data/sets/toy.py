"""The two-dimensional distributions of the WGAN-GP paper (Gulrajani et al., 2017)."""

from dataclasses import dataclass

import numpy as np
import torch

from maml.data.sampling.episodes import Batch, draw_seed
from maml.data.sampling.samples import SPLITS, SampleSet
from maml.validation import check_choice, check_count

DISTRIBUTIONS = ("8gaussians", "25gaussians", "swiss_roll")

_ANGLES = np.arange(8) * np.pi / 4
_GRID = range(-4, 5, 2)
# Centres and standard deviation, divided as published.
_MIXTURES = {
    "8gaussians": (2 * np.stack([np.cos(_ANGLES), np.sin(_ANGLES)], 1) / 1.414, 0.02 / 1.414),
    "25gaussians": (np.array([(x, y) for x in _GRID for y in _GRID]) / 2.828, 0.05 / 2.828),
}


@dataclass(frozen=True)
class ToySampler:
    """Endless fresh points. Splits differ even when they are given generators in the same state."""

    distribution: str
    split: int
    size: None = None

    def sample(self, count: int, generator: torch.Generator) -> Batch:
        check_count("count", count)
        random = np.random.default_rng([self.split, draw_seed(generator)])
        noise = random.standard_normal((count, 2))
        if self.distribution in _MIXTURES:
            centres, deviation = _MIXTURES[self.distribution]
            labels = random.integers(len(centres), size=count)
            points = centres[labels] + deviation * noise
        else:
            labels = np.zeros(count, np.int64)
            angle = random.uniform(1.5 * np.pi, 4.5 * np.pi, (count, 1))
            points = (angle * np.hstack([np.cos(angle), np.sin(angle)]) + 0.25 * noise) / 7.5
        return torch.from_numpy(points).float(), torch.from_numpy(labels)


def load_toy(distribution: str = "8gaussians") -> SampleSet:
    """Make the generated (synthetic) points in the plane of the WGAN-GP paper (Gulrajani et al., 2017).

    Args:
        distribution: "8gaussians", "25gaussians" or "swiss_roll".

    Returns:
        A `SampleSet` of endless fresh points. A mixture's labels are its components, and the Swiss roll has
        no classes.

    Example:
        >>> import torch
        >>> from maml.data import load_toy
        >>> samples = load_toy("8gaussians")
        >>> points, labels = samples.train.sample(64, torch.Generator().manual_seed(0))
        >>> points.shape, bool((points - samples.centres[labels]).abs().max() < 0.1)
        (torch.Size([64, 2]), True)
    """
    check_choice("distribution", distribution, DISTRIBUTIONS)
    train, validation, test = (ToySampler(distribution, split) for split in range(len(SPLITS)))
    centres = torch.from_numpy(_MIXTURES[distribution][0]).float() if distribution in _MIXTURES else None
    classes = () if centres is None else tuple(map(str, range(len(centres))))
    return SampleSet(distribution, train, validation, test, (2,), classes, synthetic=True, centres=centres)
