"""Few-shot tasks from a user's labelled `Dataset`, or from a pair of tensors."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from maml.data.io.files import naming
from maml.data.io.images import ImageFormat, check_image_shape, to_pixels
from maml.data.io.marks import mark, probed_marks
from maml.data.own.dataset_items import Items
from maml.data.sampling.class_splits import EpisodePlan, grouped
from maml.data.sampling.episodes import TaskSet, draw_seed
from maml.data.sampling.samples import SPLITS
from maml.data.sampling.user_dataset import Indexable, as_given, as_tensor, has_channels_last, naming_item
from maml.errors import UserError
from maml.randomness import seeded_for_transforms

Labelled = Indexable | tuple[Any, ...]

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
    """Make few-shot tasks from a labelled `Dataset`, or from a tuple `(inputs, labels)`.

    An item is an `(input, label)` pair, or a dict with "image" or "input", and "label". A label is a whole
    number or text. All inputs must have one shape, and are converted as follows:

    - A PIL image, or bytes with two or three axes, becomes a float32 image from 0 to 1 with channels first.
    - Other integers become int64, and floats and booleans become float32. They keep their shape and values.
    - A dict of such inputs reaches the model as keywords. So does an item that is a dict without "image" or
      "input", such as a tokeniser's output, less its label.

    Inputs are read as they are drawn, so a memory-mapped array stays mapped, and the sampler's generator also
    seeds random transforms. The labels come from `dataset.targets` if a spot check agrees with it. Otherwise
    every item is read once at the start.

    For regression, each item names its task: it is `(input, target, task)` or has the key "task", or the
    tuple has a third array. A target is a number or an array. Targets are not standardised, and all of them
    are read at the start and kept in memory.

    Args:
        dataset: Anything with a length and an index, or a tuple of arrays.
        ways: The number of classes in a task. 1 asks for regression, as do targets that are not all whole.
        shots, queries: The numbers of support examples and of query examples for each class.
        validation, test: Sets with other classes. A split that is not given is made from `dataset`. Sets
            with a list of `classes`, such as torchvision's `ImageFolder`, are compared by those names.
        size: Crop images to their central square and resize them to this many pixels a side.
        rotate, split_ways, min_examples, resplit: As for `load_folder`.
        name: The name to show beside results. The default is the name of the data set's class.

    Returns:
        A `TaskSet` whose splits have different classes.

    Example:
        >>> import torch
        >>> from maml.data import tasks_from_dataset
        >>> inputs, labels = torch.randn(200, 12), torch.arange(200) % 20
        >>> tasks = tasks_from_dataset((inputs, labels), ways=3, shots=2, queries=4)
        >>> x, y = tasks.train.sample(8, torch.Generator().manual_seed(0)).support
        >>> x.shape, y[0].tolist()
        (torch.Size([8, 6, 12]), [0, 0, 1, 1, 2, 2])
    """
    given = dict(zip(SPLITS, (dataset, validation, test), strict=True))
    parts = {split: Items(data) for split, data in given.items() if data is not None}
    regression = ways == 1 or parts["train"].is_regression()
    plan = EpisodePlan(
        regression=regression,
        ways=1 if regression else ways,
        shots=shots,
        queries=queries,
        rotate=rotate,
        split_ways=None if regression else split_ways,
        min_examples=min_examples,
        resplit=resplit,
    )
    if size is not None:
        check_image_shape(size, 1)
    for part in parts.values():
        part.read_labels(regression=regression)
    each = [part.targets for part in parts.values() if part.targets is not None]
    if len({part.shape[1:] for part in each}) > 1:
        raise UserError("The targets of dataset, validation and test differ in shape.")
    targets = torch.cat(each) if regression else None
    reader = _Reader(list(parts.values()), size)
    entries = ((split, label) for split, part in parts.items() for label in part.classes())
    splits = plan.divide(grouped((*entry, row) for row, entry in enumerate(entries)), "the data set")
    marks = partial(reader.marks, targets=targets)
    name = name or ("tensors" if isinstance(dataset, tuple) else type(dataset).__name__)
    return plan.tasks(name, reader, splits, marks, targets, image_format=reader.image_format)


class _Reader:
    """The inputs of several parts, numbered in one run and read on demand. The first sets the form."""

    def __init__(self, parts: Sequence[Items], size: int | None) -> None:
        self.parts, self.size = parts, size
        self.starts = np.cumsum([0, *(len(part.labels) for part in parts)])
        #: By key. An input that is no dict has the one key None.
        self.first: dict[str | None, Tensor] = {}
        with seeded_for_transforms(0):
            for part in parts:
                self._one(part, 0)
        first: Any = self.first.get(None)
        shape = tuple(getattr(first, "shape", ()))
        self.shape = (int(self.starts[-1]), *shape)
        plain = len(shape) == 3 and first.dtype == torch.uint8 and shape[0] in (1, 3) and shape[1] == shape[2]
        self.image_format = ImageFormat(shape[1], shape[0]) if plain else None

    def read(self, rows: Tensor, generator: torch.Generator) -> Any:
        batch = {key: first.new_empty((len(rows), *first.shape)) for key, first in self.first.items()}
        owners = np.searchsorted(self.starts, rows.numpy(), "right") - 1
        seed = draw_seed(generator)
        for owner in np.unique(owners):
            part, places = self.parts[owner], np.flatnonzero(owners == owner)
            read = self._many(part, rows.numpy()[places] - self.starts[owner], seed + int(owner))
            for key, whole in batch.items():
                whole[places] = read[key]
        return batch.get(None, batch)

    def marks(self, groups: list[list[int]], targets: Tensor | None) -> list[list[str]]:
        def read(row: int) -> Any:
            owner = int(np.searchsorted(self.starts, row, "right")) - 1
            value = self.parts[owner].input(row - int(self.starts[owner]))
            values = [value[key] for key in sorted(value)] if isinstance(value, Mapping) else [value]
            return b"".join(
                as_given(one).tobytes() for one in values + ([] if targets is None else [targets[row]])
            )

        if all(part.paired for part in self.parts) and self.shape[0] <= _MOST_MARKED:
            return [[mark(read(row)) for row in rows] for rows in groups]
        return probed_marks(read, groups)

    def _many(self, part: Items, indices: np.ndarray, seed: int) -> dict[str | None, Tensor]:
        items = part.items
        numeric = isinstance(items, Tensor) or (isinstance(items, np.ndarray) and items.dtype != object)
        if part.paired and numeric and self.size is None:
            batch = _standard(as_tensor(items[indices]))
            # Otherwise the loop below names the item.
            if batch.isfinite().all():
                return {None: batch}
        with seeded_for_transforms(seed):
            each = [self._one(part, index) for index in indices.tolist()]
        return {key: torch.stack([one[key] for one in each]) for key in self.first}

    def _one(self, part: Items, index: int) -> dict[str | None, Tensor]:
        value, one = part.input(index), {}
        with naming_item(index):
            for key, field in value.items() if isinstance(value, Mapping) else [(None, value)]:
                with naming(f"its field {key!r}") if key else nullcontext():
                    one[key] = self._tensor(field, self.first.get(key))
            self.first = self.first or one
            found, wanted = (
                {key: (t.dtype, tuple(t.shape)) for key, t in x.items()} for x in (one, self.first)
            )
            if found != wanted:
                raise UserError(
                    f"it is {found.get(None, found)}, but the first item is {wanted.get(None, wanted)}. "
                    "Give all inputs one type and shape: pad sequences, or for images set size."
                )
        return one

    def _tensor(self, value: Any, first: Tensor | None) -> Tensor:
        if not isinstance(value, Image.Image):
            tensor = _standard(as_tensor(value)[None])[0]
            if not tensor.isfinite().all():
                raise UserError("it holds NaN or infinity.")
            if self.size is None:
                return tensor
            if tensor.dtype != torch.uint8 or len(tensor) > 4:
                raise UserError(
                    "size applies to PIL images and images of bytes. Resize others in the data set."
                )
            value = Image.fromarray(tensor.permute(1, 2, 0).squeeze(2).numpy())
        grey = Image.getmodebase(value.mode) == "L" if first is None else len(first) == 1
        return torch.from_numpy(to_pixels(value, self.size, 1 if grey else 3))


def _standard(batch: Tensor) -> Tensor:
    """Images as bytes with channels first, which the sampler scales. The rest as int64 or float32."""
    if batch.dtype == torch.uint8 and batch.ndim == 3:
        return batch[:, None]
    if batch.dtype == torch.uint8 and batch.ndim == 4:
        return batch.permute(0, 3, 1, 2) if has_channels_last(batch.shape[1:]) else batch
    batch = batch[:, None] if batch.ndim == 1 else batch
    return batch.float() if batch.is_floating_point() or batch.dtype == torch.bool else batch.long()
