"""Read a user's `Dataset`, whatever its items are made of, as batches of one form."""

import logging
import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from numbers import Number, Real
from typing import Any, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor
from torch.utils.data import IterableDataset

from maml.data.io.files import naming
from maml.data.io.images import to_pixels
from maml.data.io.marks import probed_marks
from maml.data.sampling.episodes import Batch, draw_seed
from maml.errors import UserError
from maml.randomness import seeded_for_transforms
from maml.validation import check_count

INPUT_KEYS = ("image", "img", "pixel_values", "input", "inputs", "x")
LABEL_KEYS = ("label", "labels", "target", "y")
_CHANNELS = (1, 3, 4)
# Bicubic resizing overshoots black and white by up to about this share of the range.
_OVERSHOOT = 0.2
_ROUNDING = 1e-5
# An oblong input with two axes is taken for a signal if it is thinner, or more times as long as wide.
_THINNEST, _LONGEST = 7, 8

log = logging.getLogger(__name__)


class Indexable(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Any: ...


class DatasetReader:
    """Reads items on demand. The first item sets the shape; `from_dataset` describes the arguments."""

    def __init__(
        self,
        dataset: Indexable,
        *,
        classes: int | Sequence[str] | None,
        value_range: Sequence[float],
        size: int | None,
        images: bool | None = None,
    ) -> None:
        check_indexable(dataset)
        ends = list(value_range) if isinstance(value_range, Iterable) else []
        if (
            len(ends) != 2
            or not all(isinstance(end, Real) for end in ends)
            or not 0 < ends[1] - ends[0] < float("inf")
        ):
            raise UserError(f"value_range must be two numbers, the lower first, not {value_range!r}.")
        if size is not None:
            check_count("size", size)
        self.dataset, self.value_range, self.size = dataset, ends, size
        self.classes = _class_names(getattr(dataset, "classes", 0) if classes is None else classes)
        self.images, self._has_clipped = images, False
        self.shape: tuple[int, ...] = ()
        self.shape = tuple(self.read(np.zeros(1, int), torch.Generator())[0].shape[1:])

    def read(self, rows: np.ndarray, generator: torch.Generator) -> Batch:
        """The items at `rows`. The generator seeds any random transforms."""
        indices = rows.tolist()
        with seeded_for_transforms(draw_seed(generator)):
            # The user's own errors keep their tracebacks.
            items = [self.dataset[index] for index in indices]
        inputs, labels = [], []
        for index, item in zip(indices, items, strict=True):
            with naming_item(index):
                value, label = unpack_item(item)
                inputs.append(self._input(value))
                labels.append(self._label(label))
        return torch.stack(inputs), torch.tensor(labels, dtype=torch.int64, device="cpu")

    def marks(self, groups: list[list[int]]) -> list[list[str]]:
        return probed_marks(lambda row: as_given(unpack_item(self.dataset[row])[0]), groups)

    def _input(self, value: Any) -> Tensor:
        if isinstance(value, Image.Image):
            self._check_may_be_image()
            grey = Image.getmodebase(value.mode) == "L"
            channels = 1 if (self.shape[0] == 1 if self.shape else grey) else 3
            tensor = torch.from_numpy(to_pixels(value, self.size, channels) / 127.5 - 1).float()
        else:
            tensor = as_tensor(value)
            if not tensor.isfinite().all():
                raise UserError("it holds NaN or infinity.")
            tensor = self._image(tensor) if self._is_image(tensor) else torch.atleast_1d(tensor).float()
        if self.shape and tensor.shape != self.shape:
            raise UserError(
                f"its shape is {tuple(tensor.shape)}, but item 0 has {self.shape}. "
                "Give all items one shape; for images of mixed sizes, set size."
            )
        return tensor

    def _is_image(self, tensor: Tensor) -> bool:
        if tensor.ndim == 3:
            self._check_may_be_image()
        if tensor.ndim != 2:
            return tensor.ndim == 3
        if self.images is None:  # The first item decides for all.
            short, long = sorted(tensor.shape)
            self.images = tensor.dtype == torch.uint8 or bool(self.size) or long == short
            if not self.images and short >= _THINNEST and long <= _LONGEST * short:
                self.images = True
                log.warning(
                    "The data set's items of shape %s are taken for grey images. Say whether they are: "
                    "data.images=true or data.images=false.",
                    tuple(tensor.shape),
                )
        return self.images

    def _check_may_be_image(self) -> None:
        if self.images is False:
            raise UserError("it is an image or has three axes, and images is false. Flatten one of its axes.")

    def _image(self, image: Tensor) -> Tensor:
        way_out = " If these are signals, set images to false." * (image.ndim == 2)
        if image.ndim == 2:
            image = image[None]
        elif has_channels_last(image.shape):
            image = image.permute(2, 0, 1)
        low, high = (0, 255) if image.dtype == torch.uint8 else self.value_range
        image = image.float()
        least, most = map(float, image.aminmax())
        if (excess := max(low - least, most - high) / (high - low)) > _ROUNDING:
            fault = (
                f"values run from {least:g} to {most:g}, but value_range is ({low:g}, {high:g}). Set "
                "value_range to the values of black and white, or take normalisation out of the data set."
                f"{way_out}"
            )
            if excess > _OVERSHOOT:
                raise UserError(f"its {fault}")
            if not self._has_clipped:
                log.warning("The data set's images are clipped: one's %s", fault)
            self._has_clipped = True
        if self.size is not None and image.shape[1:] != (self.size, self.size):
            side = min(image.shape[1:])
            top, left = ((length - side) // 2 for length in image.shape[1:])
            square = image[None, :, top : top + side, left : left + side]
            image = F.interpolate(square, self.size, mode="bicubic", antialias=True)[0]
        return ((image - low) / ((high - low) / 2) - 1).clamp_(-1, 1)

    def _label(self, label: Any) -> int:
        if not self.classes:
            return 0
        if label is None:
            raise UserError("it has no label. Return (input, label), or set classes to 0.")
        if isinstance(label, Tensor | np.ndarray | np.generic) and math.prod(label.shape) == 1:
            label = label.item()
        if isinstance(label, str) and label in self.classes:
            return self.classes.index(label)
        if isinstance(label, int | float) and label in range(len(self.classes)):
            return int(label)
        raise UserError(
            f"its label is {label!r}, which is neither a class's name nor a whole number from 0 to "
            f"{len(self.classes) - 1}. Correct classes, or set it to 0 to ignore labels."
        )


def naming_item(index: int) -> AbstractContextManager[None]:
    return naming(f"Item {index} of the data set")


def check_indexable(dataset: Indexable) -> None:
    indexable = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    if not indexable or isinstance(dataset, IterableDataset | str):
        raise UserError(
            f"A data set needs __len__ and __getitem__, so that samples can be held out and drawn at "
            f"random, and {type(dataset).__name__} is not such a set. If it fits in memory, pass a list "
            "of its items."
        )
    if not len(dataset):
        raise UserError("The data set is empty.")


def has_channels_last(shape: Sequence[int]) -> bool:
    return shape[2] in _CHANNELS and shape[0] not in _CHANNELS


def _class_names(classes: Any) -> tuple[str, ...]:
    if isinstance(classes, Tensor | np.ndarray):
        classes = classes.tolist()
    if isinstance(classes, Iterable) and not isinstance(classes, str):
        return tuple(map(str, classes))
    check_count("classes", classes, least=0)
    return tuple(map(str, range(classes)))


def unpack_item(item: Any) -> tuple[Any, Any]:
    if isinstance(item, Mapping):
        value, label = (
            next((item[key] for key in keys if key in item), None) for keys in (INPUT_KEYS, LABEL_KEYS)
        )
        if value is None:
            raise UserError(f"its keys are {list(item)}, and none is one of {list(INPUT_KEYS)}.")
        return value, label
    if isinstance(item, tuple | list) and item and not isinstance(item[0], Number):
        return item[0], item[1] if len(item) > 1 else None
    return item, None


def as_given(value: Any) -> np.ndarray:
    """An input's values, before any resizing or scaling."""
    return np.asarray(value if isinstance(value, Image.Image) else as_tensor(value).double())


def as_tensor(value: Any) -> Tensor:
    if isinstance(value, Tensor):
        tensor = value.detach().as_subclass(Tensor).cpu()
    else:
        try:
            # A copy, since torch takes neither read-only arrays nor negative strides.
            tensor = torch.from_numpy(np.array(value, order="C"))
        except (TypeError, ValueError) as error:
            raise UserError(
                f"its input ({type(value).__name__}) is not a tensor, an array of numbers or a PIL image."
            ) from error
    if tensor.is_complex() or not tensor.numel():
        raise UserError("its input holds no real numbers.")
    return tensor
