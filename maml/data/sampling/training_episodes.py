"""Training tasks that are larger or more varied than those of a test, and transforms of their inputs."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from maml.data.sampling.episodes import Batch, Episodes, TaskSampler, TaskSet, draw_seed, with_each_set
from maml.errors import UserError
from maml.randomness import seeded_for_transforms

Transform = Callable[[Tensor], Any]

# A warp moves this many points a side, and the pixels between them follow smoothly.
_WARP_POINTS = 3


def resize_training(tasks: TaskSet, sizes: dict[str, int | None], least: dict[str, int | None]) -> TaskSet:
    """With other ``sizes`` in training: ways, shots, queries. Those in ``least`` vary down to that."""
    sampler: Any = tasks.train
    if changes := {key: size for key, size in sizes.items() if size is not None}:
        try:
            sampler = replace(sampler, **changes)
        except UserError as error:
            keys = " or ".join(f"data.train_{key}" for key in sizes)
            raise UserError(f"{keys} is too high for training: {error}") from None
    ranges = {key: (low, getattr(sampler, key)) for key, low in least.items() if low is not None}
    for key, (low, high) in ranges.items():
        if low > high:
            raise UserError(
                f"data.min_{key} is {low}, and training has at most {high}. "
                f"Lower it, or raise data.train_{key}."
            )
    outputs = sampler.ways if tasks.classification else tasks.outputs
    return replace(tasks, train=Varied(sampler, ranges) if ranges else sampler, outputs=outputs)


def augment_training(tasks: TaskSet, *, shift: int, mirror: bool, warp: float = 0.0) -> TaskSet:
    asked = {"data.train_shift": shift, "data.train_mirror": mirror, "data.train_warp": warp}
    key, shape = next(filter(asked.get, asked), None), tasks.input_shape
    if key is None:
        return tasks
    if len(shape) != 3:
        raise UserError(f"{key} needs images, not inputs of shape {shape}.")
    if not tasks.classification:
        raise UserError(f"{key} needs classes. Use data.train_transform.")
    if shift >= min(shape[1:]):
        raise UserError(
            f"data.train_shift is {shift}, and the images have only {min(shape[1:])} pixels a side."
        )
    return replace(tasks, train=_Augmented(tasks.train, tasks.outputs, shift, mirror, warp))


def with_transform(tasks: TaskSet, transform: Transform, key: str, splits: Iterable[str]) -> TaskSet:
    """The config's ``key`` has named a transform for each input of these ``splits``."""
    if not tasks.input_shape:
        raise UserError(
            f"{key} takes one tensor, and these inputs are dicts. Transform them in the data set."
        )

    def change(batch: Batch, generator: torch.Generator) -> Batch:
        with seeded_for_transforms(draw_seed(generator)):
            return transformed(batch[0].flatten(0, 1), transform, key).view(batch[0].shape), batch[1]

    return with_each_set(tasks, change, splits)


def transformed(inputs: Tensor, transform: Transform, key: str) -> Tensor:
    """Each input on its own, so that each has its own draws."""
    given = f"a {inputs.dtype} tensor of shape {tuple(inputs.shape[1:])}"
    try:
        results = [transform(one.clone()) for one in inputs]
    except TypeError as error:
        raise UserError(
            f"{key} cannot take {given}: {error}\n"
            "Those of torchvision.transforms.v2 can, and need no ToTensor."
        ) from error
    for result in results:
        if not isinstance(result, Tensor) or (result.shape, result.dtype) != (inputs.shape[1:], inputs.dtype):
            found = (
                f"{result.dtype} of shape {tuple(result.shape)}"
                if isinstance(result, Tensor)
                else type(result).__name__
            )
            raise UserError(
                f"{key} must return what it is given, {given}, not {found}. data.size sets the size."
            )
    return torch.stack(results)


@dataclass(frozen=True)
class Varied:
    """Draws its sizes once for all the tasks of a call, so that they can still be batched."""

    sampler: Any
    ranges: dict[str, tuple[int, int]]
    _made: dict[tuple[int, ...], TaskSampler] = field(default_factory=dict)

    def sample(self, tasks: int, generator: torch.Generator) -> Episodes:
        sizes = {
            key: int(torch.randint(low, high + 1, (), generator=generator, device="cpu"))
            for key, (low, high) in self.ranges.items()
        }
        if (drawn := tuple(sizes.values())) not in self._made:
            self._made[drawn] = replace(self.sampler, **sizes)
        return replace(self._made[drawn].sample(tasks, generator), ways=sizes.get("ways"))


@dataclass(frozen=True)
class _Augmented:
    sampler: TaskSampler
    ways: int
    shift: int
    mirror: bool
    warp: float

    def sample(self, tasks: int, generator: torch.Generator) -> Episodes:
        episodes = self.sampler.sample(tasks, generator)
        # A whole class at a time, since a mirrored character is another character.
        mirrored = (torch.rand(tasks, self.ways, generator=generator, device="cpu") < 0.5) & self.mirror
        support, query = (
            (self._warped(self._moved(images, mirrored.gather(1, labels), generator), generator), labels)
            for images, labels in (episodes.support, episodes.query)
        )
        return Episodes(support, query, episodes.ways)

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

    def _warped(self, images: Tensor, generator: torch.Generator) -> Tensor:
        """Each image bent, stretched and slanted by itself, as another hand might have drawn it."""
        if not self.warp:
            return images
        flat = images.flatten(0, 1)
        size = (len(flat), 2, _WARP_POINTS, _WARP_POINTS)
        draws = torch.rand(size, generator=generator, dtype=flat.dtype, device="cpu")
        # In a grid's units, an image's side is 2 long.
        moves = (2 * draws - 1) * (2 * self.warp)
        line = torch.linspace(-1, 1, _WARP_POINTS, dtype=flat.dtype, device="cpu")
        points = torch.stack(torch.meshgrid(line, line, indexing="xy")) + moves
        grid = F.interpolate(points, flat.shape[-2:], mode="bilinear", align_corners=True).movedim(1, -1)
        # Bilinear reading would blur the images, which a test's are not. Bicubic overshoots their range.
        warped = F.grid_sample(flat, grid, mode="bicubic", padding_mode="border", align_corners=True)
        return warped.clamp_(*flat.aminmax()).view(images.shape)
