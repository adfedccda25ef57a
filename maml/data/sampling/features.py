"""The same tasks, with a fixed network's features in the place of each image."""

import hashlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from maml.data.io.cache import cached, digest
from maml.data.sampling.classes import ClassSampler, Examples, read_rows, scaled
from maml.data.sampling.episodes import Batch, ChangedSampler, TaskSampler, TaskSet
from maml.data.sampling.samples import SPLITS
from maml.data.sampling.training_episodes import Varied

# Of the images in one call of the network: 16 of 224 pixels a side.
_PIXELS_AT_ONCE = 16 * 224**2


@dataclass(frozen=True)
class Encoder:
    #: From a batch of images to their features, both on the CPU.
    network: Callable[[Tensor], Tensor]
    #: Changes whenever the features would.
    stamp: str

    def __call__(self, images: Tensor) -> Tensor:
        return torch.cat([self.network(part) for part in images.split(_batch_size(images.shape))])

    def encode_set(self, batch: Batch, generator: torch.Generator) -> Batch:
        return self(batch[0].flatten(0, 1)).unflatten(0, batch[0].shape[:2]), batch[1]


def with_features(tasks: TaskSet, encoder: Encoder) -> TaskSet:
    """A generator draws the same tasks from both."""
    samplers = {split: _encoded(getattr(tasks, split), encoder) for split in SPLITS}
    return replace(tasks, **samplers)  # type: ignore[arg-type]


def is_cached(sampler: object) -> bool:
    """Images that are rotated, transformed or made on demand differ from draw to draw."""
    if isinstance(sampler, Varied):
        return is_cached(sampler.sampler)
    return (
        isinstance(sampler, ClassSampler)
        and isinstance(sampler.examples, Tensor | np.ndarray)
        and not sampler.rotate
    )


def _batch_size(shape: tuple[int, ...]) -> int:
    return max(_PIXELS_AT_ONCE // (shape[-2] * shape[-1]), 1)


def _encoded(sampler: TaskSampler, encoder: Encoder) -> TaskSampler:
    if not is_cached(sampler):
        return ChangedSampler(sampler, encoder.encode_set)
    if isinstance(sampler, Varied):
        return Varied(_encoded(sampler.sampler, encoder), sampler.ranges)
    assert isinstance(sampler, ClassSampler)
    rows = torch.cat(list(sampler.members)).unique()
    return replace(sampler, examples=_Cached(sampler.examples, rows, encoder, sampler.split))


@dataclass(frozen=True, eq=False)
class _Cached:
    """The features of one split's `rows`, made at the first draw and kept on disk for later runs."""

    images: Examples
    rows: Tensor
    encoder: Encoder
    split: str

    @property
    def shape(self) -> tuple[int, ...]:
        return self.images.shape[:1]

    def read(self, rows: Tensor, generator: torch.Generator) -> Tensor:
        return self._features[torch.searchsorted(self.rows, rows)]

    @cached_property
    def _features(self) -> Tensor:
        batches = self.rows.split(_batch_size(self.images.shape))
        images = partial(read_rows, self.images, generator=torch.Generator())
        contents = hashlib.sha256()
        for rows in batches:
            contents.update(images(rows).contiguous().numpy().data)

        def encode() -> Iterator[np.ndarray]:
            for rows in tqdm(batches, f"Features of the {self.split} images", leave=False, disable=None):
                yield self.encoder(scaled(images(rows))).numpy()

        stamp = digest([self.encoder.stamp, str(tuple(self.images.shape[1:])), contents.hexdigest()])
        return torch.from_numpy(cached(f"features-{stamp[:24]}", stamp, encode).copy())
