"""What every source of samples hands to a GAN's trainer."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from maml.data.io.cache import digest
from maml.data.io.marks import Marks, marks_of_rows
from maml.data.sampling.episodes import Batch, draw_seed
from maml.data.sampling.user_dataset import DatasetReader, Indexable
from maml.errors import UserError
from maml.validation import check_count

SPLITS = ("train", "validation", "test")
MOST_HELD_OUT = 5000


class Sampler(Protocol):
    """The protocol of a source of samples for a GAN: any object with `size` and `sample` is one.

    A sampler must keep no state and draw only from the generator that it is given.
    """

    @property
    def size(self) -> int | None:
        """How many samples there are, or None if there is no end to them."""

    def sample(self, count: int, generator: torch.Generator) -> Batch:
        """Draw a batch on the CPU. No sample is drawn twice as long as `count` is at most `size`.

        Args:
            count: How many samples to draw.
            generator: A CPU generator, whose state alone decides what is drawn.

        Returns:
            Float32 inputs, with images from -1 to 1, and int64 labels, which are zeros without classes.
        """


@dataclass(frozen=True, eq=False)
class SampleSet:
    """Data for a GAN: three disjoint splits of one distribution, and what a model must know to fit it.

    The loaders in `maml.data` make splits that no seed or directory order changes.

    Attributes:
        name: The name of the data.
        train, validation, test: A `Sampler` for each split.
        shape: The shape of one sample.
        classes: The name of each label. It is empty for unlabelled data.
        synthetic: Whether the data is generated.
        centres: The modes of a mixture, one in each row, or None for other data.
        columns: A table's headings. It is empty for other data.

    Example:
        >>> from maml.data import load_toy
        >>> samples = load_toy("25gaussians")
        >>> samples.label, samples.shape, len(samples.classes)
        ('25gaussians (synthetic)', (2,), 25)
    """

    name: str
    train: Sampler
    validation: Sampler
    test: Sampler
    shape: tuple[int, ...]
    classes: tuple[str, ...]
    synthetic: bool
    centres: Tensor | None = None
    columns: tuple[str, ...] = ()

    @property
    def label(self) -> str:
        """The name to show beside a result, so that generated data is never taken for real data."""
        return f"{self.name} (synthetic)" if self.synthetic else self.name


@dataclass(frozen=True, eq=False)
class RowSampler:
    """Draws some of a split's `rows`, and has `read` make a batch of them. Splits share their storage."""

    rows: np.ndarray
    read: Callable[[np.ndarray, torch.Generator], Batch]
    marks: Marks
    #: The label of every row, or a name for all the rows where a run remembers no classes.
    groups: np.ndarray | str

    @property
    def size(self) -> int:
        return len(self.rows)

    def sample(self, count: int, generator: torch.Generator) -> Batch:
        check_count("count", count)
        # Unlike torch.randperm, NumPy's choice does not take longer for a larger set.
        random = np.random.default_rng(draw_seed(generator))
        rounds, rest = divmod(count, self.size)
        drawn = np.concatenate([*[self.rows] * rounds, random.choice(self.rows, rest, replace=False)])
        return self.read(random.permutation(drawn), generator)


def from_dataset(
    dataset: Indexable,
    *,
    classes: int | Sequence[str] | None = None,
    value_range: Sequence[float] = (0, 1),
    size: int | None = None,
    name: str | None = None,
    images: bool | None = None,
) -> SampleSet:
    """Make a GAN's samples from anything with a length and an index, such as a PyTorch `Dataset`.

    An item is an input, an `(input, label)` pair, or a dict with "image" and perhaps "label". An input is a
    tensor, an array or a PIL image. Images may have their channels first or last, and are scaled to the range
    from -1 to 1. Any other input keeps its shape and values. Items are read as they are drawn, and the
    sampler's generator also seeds their random transforms.

    Args:
        dataset: The items.
        classes: The number of classes, or their names. 0 ignores the labels. The default is
            `dataset.classes`, or 0 without that attribute.
        value_range: The values of black and white in images that are not bytes. Values outside it are
            clipped with a warning, and are an error if they exceed it by more than a fifth of its width.
        size: Crop images to their central square and resize them to this many pixels a side.
        name: The name to show beside results. The default is the name of the data set's class.
        images: Whether an input with two axes is a grey image, and not a signal. By default it is an image
            if it holds bytes, if `size` is given, or if it is square. It is also taken for one, with a
            warning, if it is at least 7 by 7 and at most 8 times as long as wide. An input with three axes
            is always an image.

    Returns:
        A `SampleSet`. Validation and the test each hold a tenth of the items, and at most 5,000.

    Example:
        >>> import torch
        >>> from maml.data import from_dataset
        >>> samples = from_dataset(torch.ones(100, 3, 8, 8))
        >>> samples.shape, samples.train.size, samples.test.size
        ((3, 8, 8), 80, 10)
    """
    reader = DatasetReader(dataset, classes=classes, value_range=value_range, size=size, images=images)
    held_out = held_out_count(len(dataset), "The data set")
    # NumPy promises that RandomState's stream never changes.
    rows = _cut(np.random.RandomState(0).permutation(len(dataset)), held_out)
    train, validation, test = (
        RowSampler(rows[split], reader.read, reader.marks, "all samples") for split in SPLITS
    )
    name = name or type(dataset).__name__
    return SampleSet(name, train, validation, test, reader.shape, reader.classes, synthetic=False)


def from_images(
    name: str,
    images: np.ndarray,
    labels: np.ndarray,
    classes: Sequence[str],
    rows: Mapping[str, np.ndarray],
    marks: Marks | None = None,
) -> SampleSet:
    """Samples from bytes of shape (images, channels, height, width), given the rows of each split."""
    read, marks = partial(_read_images, images, labels), marks or partial(marks_of_rows, images)
    groups = labels if len(classes) else "all images"
    train, validation, test = (RowSampler(rows[split], read, marks, groups) for split in SPLITS)
    return SampleSet(name, train, validation, test, images.shape[1:], tuple(classes), synthetic=False)


def _read_images(images: np.ndarray, labels: np.ndarray, rows: np.ndarray, _: torch.Generator) -> Batch:
    inputs = torch.from_numpy(images[rows].astype(np.float32, order="C"))
    return inputs.div_(127.5).sub_(1), torch.from_numpy(labels[rows].astype(np.int64))


def held_out_count(total: int, what: str) -> int:
    """The size of the validation split, and of the test split."""
    if total < len(SPLITS):
        raise UserError(f"{what} has {total} of the 3 samples needed at least: to train, validate and test.")
    return min(max(total // 10, 1), MOST_HELD_OUT)


def split_by_name(names: Sequence[str], groups: np.ndarray, held_out: int) -> dict[str, np.ndarray]:
    """The rows of each split. Each group, numbered from 0, gives up its share and keeps one to train on.

    Ordering by a hash of the name is a shuffle that no seed, library version or directory order changes.
    """
    hashes = np.array([int(digest([name])[:13], 16) for name in names])
    order = np.lexsort((hashes, groups))
    hashes, groups, sizes = hashes[order], groups[order], np.bincount(groups)
    rank = np.arange(len(order)) - (sizes.cumsum() - sizes)[groups]
    # Each group is spread evenly over [0, 1). The hash's low digits break ties between groups fairly.
    place = (rank + hashes % 2**24 / 2**24) / sizes[groups]
    return _cut(order[np.lexsort((hashes, place, rank == sizes[groups] - 1))], held_out)


def _cut(order: np.ndarray, held_out: int) -> dict[str, np.ndarray]:
    validation, test, train = np.split(order, [held_out, 2 * held_out])
    return {"train": train, "validation": validation, "test": test}
