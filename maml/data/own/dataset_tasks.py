"""Few-shot tasks from a user's labelled `Dataset`, or from a pair of tensors."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import TensorDataset
from tqdm import tqdm

from maml.data.io.images import ImageFormat, check_image_shape, to_pixels
from maml.data.io.marks import mark, probed_marks
from maml.data.sampling.class_splits import EpisodePlan, grouped
from maml.data.sampling.episodes import TaskSet
from maml.data.sampling.samples import SPLITS, draw_seed
from maml.data.sampling.user_dataset import (
    Indexable,
    as_given,
    as_tensor,
    check_indexable,
    has_channels_last,
    unpack_item,
)
from maml.errors import UserError
from maml.randomness import seeded_for_transforms

Labelled = Indexable | tuple[Any, Any]

_SPOT_CHECKS = 16
# Arrays with more rows may be larger than memory, and are probed like any other data set.
_MOST_MARKED = 50_000


def tasks_from_dataset(
    dataset: Labelled,
    *,
    ways: int,
    shots: int,
    queries: int,
    validation: Labelled | None = None,
    test: Labelled | None = None,
    size: int | None = None,
    rotate: bool = False,
    split_ways: int | None = None,
    min_examples: int = 0,
    resplit: bool = False,
    name: str | None = None,
) -> TaskSet:
    """Tasks from anything with a length and an index, or from a tuple `(inputs, labels)`.

    An item is an `(input, label)` pair, or a dict with "image" or "input", and "label". A label is a whole
    number or text. PIL images, and bytes with two or three axes, become float32 images in [0, 1]. Any other
    input keeps its shape and values, as int64 if it holds integers and else as float32.

    Args:
        validation, test: Sets with other classes. Splits that are not given are made from `dataset`.
        size: Crop images to their central square and resize them to this many pixels a side.
        rotate, split_ways, min_examples, resplit: As for `load_folder`.
    """
    plan = EpisodePlan(
        ways=ways,
        shots=shots,
        queries=queries,
        rotate=rotate,
        split_ways=split_ways,
        min_examples=min_examples,
        resplit=resplit,
    )
    if size is not None:
        check_image_shape(size, 1)
    given = dict(zip(SPLITS, (dataset, validation, test), strict=True))
    parts = {split: _Part(data) for split, data in given.items() if data is not None}
    reader = _Reader(list(parts.values()), size)
    entries = ((split, label) for split, part in parts.items() for label in part.classes())
    splits = plan.divide(grouped((*entry, row) for row, entry in enumerate(entries)), "the data set")
    samplers = (plan.sampler(reader, splits[split], reader.marks) for split in SPLITS)
    train_tasks, validation_tasks, test_tasks = samplers
    name = name or ("tensors" if isinstance(dataset, tuple) else type(dataset).__name__)
    return TaskSet(
        *(name, train_tasks, validation_tasks, test_tasks, reader.shape[1:], ways),
        classification=True,
        synthetic=False,
        image_format=reader.image_format,
    )


class _Part:
    """One of the user's sets. A pair of arrays is kept as such, so that a batch is read in one go."""

    def __init__(self, data: Any) -> None:
        if type(data) is TensorDataset and len(data.tensors) == 2:
            data = data.tensors
        self.paired = isinstance(data, tuple) and len(data) == 2
        self.items = data[0] if self.paired else data
        check_indexable(self.items)
        if self.paired:
            self.labels = _labels(data[1])
            if len(self.labels) != len(self.items):
                raise UserError(f"There are {len(self.items):,} inputs and {len(self.labels):,} labels.")
        else:
            with seeded_for_transforms(0):
                self.labels = self._declared_labels() or [
                    self._item(index)[1]
                    for index in tqdm(range(len(data)), "Reading labels", leave=False, disable=None)
                ]

    def classes(self) -> list[str]:
        """Each item's class. Two image folders both number theirs from 0, so names count where known."""
        names = getattr(self.items, "classes", None)
        if not isinstance(names, list | tuple) or getattr(self.items, "target_transform", None) is not None:
            return self.labels
        name_of = {str(number): str(name) for number, name in enumerate(names)}
        usable = len(set(name_of.values())) == len(names) and name_of.keys() >= set(self.labels)
        return [name_of[label] for label in self.labels] if usable else self.labels

    def input(self, index: int) -> Any:
        if self.paired:
            return self.items[index]
        value, label = self._item(index)
        if label != self.labels[index]:
            raise UserError(
                f"Item {index} of the data set has the label {label}, but was listed as "
                f"{self.labels[index]}. A label must not change, and must agree with the set's targets."
            )
        return value

    def _item(self, index: int) -> tuple[Any, str]:
        item = self.items[index]  # The user's own errors keep their tracebacks.
        try:
            value, label = unpack_item(item)
            return value, _label(label)
        except UserError as error:
            raise UserError(f"Item {index} of the data set cannot be used: {error}") from error

    def _declared_labels(self) -> list[str] | None:
        """torchvision's `targets` spare reading every image, where they are what the items really carry."""
        if getattr(self.items, "target_transform", None) is not None:
            return None
        try:
            labels = _labels(getattr(self.items, "targets", None))
        except UserError:
            return None
        if len(labels) != len(self.items):
            return None
        spots = np.linspace(0, len(labels) - 1, _SPOT_CHECKS).astype(int).tolist()
        return labels if all(self._item(index)[1] == labels[index] for index in spots) else None


class _Reader:
    """The inputs of several parts, numbered in one run and read on demand. The first sets the form."""

    def __init__(self, parts: Sequence[_Part], size: int | None) -> None:
        self.parts, self.size = parts, size
        self.starts = np.cumsum([0, *(len(part.labels) for part in parts)])
        self.first: Tensor | None = None
        with seeded_for_transforms(0):
            self.first = first = self._one(parts[0], 0)
            for part in parts[1:]:
                self._one(part, 0)
        self.shape = (int(self.starts[-1]), *first.shape)
        plain = first.dtype == torch.uint8 and first.shape[0] in (1, 3) and first.shape[1] == first.shape[2]
        self.image_format = ImageFormat(first.shape[1], first.shape[0]) if plain else None

    def read(self, rows: Tensor, generator: torch.Generator) -> Tensor:
        assert self.first is not None
        batch = self.first.new_empty((len(rows), *self.first.shape))
        owners = np.searchsorted(self.starts, rows.numpy(), "right") - 1
        seed = draw_seed(generator)
        for owner in np.unique(owners):
            part, places = self.parts[owner], np.flatnonzero(owners == owner)
            indices = rows.numpy()[places] - self.starts[owner]
            batch[places] = self._many(part, indices, seed + int(owner))
        return batch

    def marks(self, groups: list[list[int]]) -> list[list[str]]:
        def read(row: int) -> Any:
            owner = int(np.searchsorted(self.starts, row, "right")) - 1
            return as_given(self.parts[owner].input(row - int(self.starts[owner])))

        if all(part.paired for part in self.parts) and self.shape[0] <= _MOST_MARKED:
            return [[mark(read(row)) for row in rows] for rows in groups]
        return probed_marks(read, groups)

    def _many(self, part: _Part, indices: np.ndarray, seed: int) -> Tensor:
        items = part.items
        numeric = isinstance(items, Tensor) or (isinstance(items, np.ndarray) and items.dtype != object)
        if part.paired and numeric and self.size is None:
            batch = _standard(as_tensor(items[indices]))
            # Otherwise the loop below names the item.
            if batch.isfinite().all():
                return batch
        with seeded_for_transforms(seed):
            return torch.stack([self._one(part, index) for index in indices.tolist()])

    def _one(self, part: _Part, index: int) -> Tensor:
        value = part.input(index)
        try:
            tensor = self._pixels(value) if isinstance(value, Image.Image) else self._array(value)
            if self.first is not None and (tensor.shape, tensor.dtype) != (
                self.first.shape,
                self.first.dtype,
            ):
                raise UserError(
                    f"it is {tensor.dtype} of shape {tuple(tensor.shape)}, but the first item is "
                    f"{self.first.dtype} of shape {tuple(self.first.shape)}. Give all inputs one type and "
                    "shape: pad sequences, and for images of mixed sizes set size."
                )
        except UserError as error:
            raise UserError(f"Item {index} of the data set cannot be used: {error}") from error
        return tensor

    def _pixels(self, image: Image.Image) -> Tensor:
        grey = Image.getmodebase(image.mode) == "L" if self.first is None else len(self.first) == 1
        return torch.from_numpy(to_pixels(image, self.size, 1 if grey else 3))

    def _array(self, value: Any) -> Tensor:
        tensor = _standard(as_tensor(value)[None])[0]
        if not tensor.isfinite().all():
            raise UserError("it holds NaN or infinity.")
        if self.size is None:
            return tensor
        if tensor.dtype != torch.uint8 or len(tensor) > 4:
            raise UserError("size applies to PIL images and images of bytes. Resize others in the data set.")
        return self._pixels(Image.fromarray(tensor.permute(1, 2, 0).squeeze(2).numpy()))


def _standard(batch: Tensor) -> Tensor:
    """Images as bytes with channels first, which the sampler scales. The rest as int64 or float32."""
    if batch.dtype == torch.uint8 and batch.ndim == 3:
        return batch[:, None]
    if batch.dtype == torch.uint8 and batch.ndim == 4:
        return batch.permute(0, 3, 1, 2) if has_channels_last(batch.shape[1:]) else batch
    batch = batch[:, None] if batch.ndim == 1 else batch
    return batch.float() if batch.is_floating_point() or batch.dtype == torch.bool else batch.long()


def _labels(values: Any) -> list[str]:
    if hasattr(values, "tolist"):
        values = values.tolist()
    if not isinstance(values, Sequence) or isinstance(values, str):
        raise UserError(f"The labels must be a tensor, an array or a list, not {type(values).__name__}.")
    labels = []
    for index, value in enumerate(values):
        try:
            labels.append(_label(value))
        except UserError as error:
            raise UserError(f"Item {index} of the data set cannot be used: {error}") from error
    return labels


def _label(label: Any) -> str:
    if label is None:
        raise UserError("it has no label. Return (input, label).")
    if isinstance(label, Tensor | np.ndarray | np.generic) and math.prod(label.shape) == 1:
        label = label.item()
    if isinstance(label, list) and len(label) == 1:
        (label,) = label
    if isinstance(label, str):
        return label
    if isinstance(label, int) or (isinstance(label, float) and label.is_integer()):
        return str(int(label))
    raise UserError(f"its label is {label!r}, and a class must be one whole number or a name.")
