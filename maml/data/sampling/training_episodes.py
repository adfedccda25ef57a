"""Training tasks that are larger or more varied than those of validation and the test."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from maml.data.sampling.classes import ClassSampler
from maml.data.sampling.episodes import Episodes, TaskSampler, TaskSet
from maml.errors import UserError


def vary_training(tasks: TaskSet, *, ways: int, queries: int, shift: int, mirror: bool) -> TaskSet:
    """``tasks`` with another training sampler, and as many outputs as that has ``ways``."""
    sampler: TaskSampler = tasks.train
    assert isinstance(sampler, ClassSampler)
    try:
        sampler = replace(sampler, ways=ways, queries=queries)
    except UserError as error:
        raise UserError(f"data.train_ways or data.train_queries is too high for training: {error}") from None
    if shift or mirror:
        shape = tasks.input_shape
        if len(shape) != 3:
            raise UserError(
                f"data.train_shift and data.train_mirror need images, not inputs of shape {shape}."
            )
        if shift >= min(shape[1:]):
            raise UserError(
                f"data.train_shift is {shift}, and the images have only {min(shape[1:])} pixels a side."
            )
        sampler = _Augmented(sampler, ways, shift, mirror)
    return replace(tasks, train=sampler, outputs=ways)


@dataclass(frozen=True)
class _Augmented:
    sampler: TaskSampler
    ways: int
    shift: int
    mirror: bool

    def sample(self, tasks: int, generator: torch.Generator) -> Episodes:
        episodes = self.sampler.sample(tasks, generator)
        # A whole class at a time, since a mirrored character is another character.
        mirrored = (torch.rand(tasks, self.ways, generator=generator, device="cpu") < 0.5) & self.mirror
        support, query = (
            (self._moved(images, mirrored.gather(1, labels), generator), labels)
            for images, labels in (episodes.support, episodes.query)
        )
        return Episodes(support, query)

    def _moved(self, images: Tensor, mirrored: Tensor, generator: torch.Generator) -> Tensor:
        """(tasks, examples, channels, height, width), each shifted by itself, with its border repeated."""

        def sources(size: int) -> Tensor:
            offsets = torch.randint(
                -self.shift, self.shift + 1, (*mirrored.shape, 1), generator=generator, device="cpu"
            )
            return (torch.arange(size, device="cpu") + offsets).clamp_(0, size - 1)

        rows, columns = map(sources, images.shape[-2:])
        columns = torch.where(mirrored[..., None], columns.flip(-1), columns)
        images = images.gather(-2, rows[:, :, None, :, None].expand_as(images))
        return images.gather(-1, columns[:, :, None, None, :].expand_as(images))
