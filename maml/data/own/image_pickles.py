"""The two forms of pickle in which mini-ImageNet and CIFAR-FS are passed around, one file for each split."""

import collections
import io
import logging
import pickle
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np
from PIL import Image

from maml.data.io.files import open_files, warn_left_out
from maml.data.io.image_files import ListedImages, cache_of
from maml.data.io.images import ImageFormat, to_pixels
from maml.data.io.marks import mark
from maml.data.sampling.class_splits import grouped, split_in
from maml.errors import UserError

log = logging.getLogger(__name__)


def find_pickles(source: Path, names: Iterable[str]) -> dict[str, str]:
    """The pickle of each split among `names`."""
    found: dict[str, str] = {}
    for name in sorted(name for name in names if name.lower().endswith((".pkl", ".pickle"))):
        # MetaOptNet's train_phase_val and train_phase_test, more images of the training classes, tell none.
        stem = posixpath.basename(name).lower().replace("train_phase_train", "train")
        if (told := split_in(stem)) and found.setdefault(told[0], name) != name:
            raise UserError(
                f"In {source}, {found[told[0]]} and {name} both give the {told[0]} split. "
                "Set data.root to a folder with one set of pickles."
            )
    return found


def list_pickles(source: Path, pickles: Mapping[str, str]) -> ListedImages:
    """The images of each split's file, numbered in one run. Once they are cached, no pickle is opened."""
    paths = [source / name for name in pickles.values()] if source.is_dir() else [source]
    cached = cache_of(paths, pickles.values())

    def describe() -> list[np.ndarray]:
        rows = [
            (split, label, f"{name}[{place}]", mark(image))
            for split, name in pickles.items()
            for place, (image, label) in enumerate(zip(*_load(source, name), strict=True))
        ]
        return [np.array(rows)]

    def decode(form: ImageFormat) -> Iterator[np.ndarray]:
        for name in pickles.values():
            for image in _load(source, name)[0]:
                yield to_pixels(Image.fromarray(image), form.size, form.channels)

    splits, labels, names, marks = cached("labels", describe).T.tolist()
    classes = grouped(zip(splits, labels, names, strict=True)).values()
    # Numbers that start again in each file, and run to different ends, cannot mean the same classes.
    if len(set(map(len, classes))) > 1 and all({*one} == {*map(str, range(len(one)))} for one in classes):
        log.warning("Each pickle in %s numbers its classes from 0; they are taken to differ.", source)
        labels = [f"{split} {label}" for split, label in zip(splits, labels, strict=True)]
    unlabelled = [name for name, label in zip(names, labels, strict=True) if not label]
    warn_left_out(unlabelled, f"images in {source} that no class lists")
    rows = grouped((splits[row], label, row) for row, label in enumerate(labels) if label)
    return ListedImages(
        source, names, cached, decode, lambda groups: [[marks[r] for r in g] for g in groups], rows
    )


def _load(source: Path, name: str) -> tuple[np.ndarray, list[str]]:
    try:
        if source.is_dir():
            with (source / name).open("rb") as file:
                return _contents(_unpickle(file))
        with open_files(source) as files:
            return _contents(_unpickle(io.BytesIO(files[name](limited=False))))
    except Exception as error:  # Unpickling damaged bytes can raise nearly anything.
        cause = (
            error
            if isinstance(error, UserError | OSError)
            else f"it is damaged, or not a pickle ({error!r})."
        )
        raise UserError(
            f"{name} in {source} cannot be used: {cause}\n"
            "Replace it with the published file, or save its images in one folder per class."
        ) from error


def _contents(value: Any) -> tuple[np.ndarray, list[str]]:
    """Images with channels last, and each one's class as text, which is empty if it has none."""
    fields = {_text(key): item for key, item in value.items()} if isinstance(value, dict) else {}
    if "image_data" in fields and isinstance(fields.get("class_dict"), dict):
        images = _images(fields["image_data"])
        labels = [""] * len(images)
        for name, rows in fields["class_dict"].items():
            for row in np.ravel(rows).tolist():
                if not isinstance(row, int) or not 0 <= row < len(images) or labels[row]:
                    raise UserError(f"the class {_text(name)} lists row {row!r}, which is absent or taken.")
                labels[row] = _text(name)
    elif "data" in fields and "labels" in fields:
        images = _images(fields["data"])
        numbers = fields.get("catname2label")
        names = {_text(n): _text(name) for name, n in numbers.items()} if isinstance(numbers, dict) else {}
        labels = [names.get(label, label) for label in map(_text, np.ravel(fields["labels"]).tolist())]
        if len(labels) != len(images):
            raise UserError(f"it has {len(images):,} images and {len(labels):,} labels.")
    else:
        holds = f"the keys {', '.join(fields)}" if fields else f"a {type(value).__name__}"
        raise UserError(f"it holds {holds}, and needs image_data and class_dict, or data and labels.")
    return images, labels


def _images(value: Any) -> np.ndarray:
    try:
        images = np.asarray(value)
    except ValueError as error:
        raise UserError("its images differ in size.") from error
    if images.ndim == 4 and images.shape[1] in (1, 3) and images.shape[3] not in (1, 3):
        images = images.transpose(0, 2, 3, 1)
    if images.shape[3:] == (1,):
        images = images[..., 0]
    if images.dtype != np.uint8 or images.ndim < 3 or images.shape[3:] not in ((), (3,)) or not images.size:
        raise UserError(
            f"its images are {images.dtype} of shape {images.shape}, not bytes of shape "
            "(images, height, width, 3)."
        )
    return images


def _text(value: Any) -> str:
    return value.decode("latin1") if isinstance(value, bytes) else str(value)


class _Dtype:
    """Stands in for NumPy's, whose pickled state can make it take raw bytes for pointers to objects."""

    def __init__(self, code: str, *flags: object) -> None:
        if not re.fullmatch(r"[biufcSU]\d+", code):
            raise UserError(f"it holds an array of type {code!r}, and only numbers and text are read.")
        self.dtype = np.dtype(code)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


class _Array:
    """Stands in for an array until the pickle has been read."""

    array: np.ndarray

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        shape, dtype, fortran, data = state[-4:]
        self.array = _array(data, dtype, shape, "F" if fortran else "C")


def _array(data: Any, dtype: _Dtype, shape: Any, order: Any, axes: Any = None) -> np.ndarray:
    flat = np.frombuffer(data.encode("latin1") if isinstance(data, str) else data, dtype.dtype)
    return flat.reshape(shape, order=order) if axes is None else flat.reshape(shape).transpose(axes)


_ALLOWED: dict[str, Callable[..., Any]] = {
    "numpy.dtype": _Dtype,
    "numpy.ndarray": _Array,
    "numpy.core.multiarray._reconstruct": lambda *_: _Array(),
    "numpy.core.multiarray.scalar": lambda dtype, data: _array(data, dtype, (), "C").item(),
    "numpy.core.numeric._frombuffer": _array,
    "collections.OrderedDict": collections.OrderedDict,
    "collections.defaultdict": lambda *_: {},
    "builtins.list": list,
    "builtins.set": set,
    "builtins.frozenset": frozenset,
    # How Python 3 writes bytes in the protocols that Python 2 can read.
    "builtins.bytes": lambda: b"",
    "_codecs.encode": lambda text, _: text.encode("latin1"),
}


class _Unpickler(pickle.Unpickler):
    """Reads arrays and plain values, and refuses whatever would run code."""

    def find_class(self, module: str, name: str) -> Any:
        known = f"{module}.{name}".replace("numpy._core", "numpy.core").replace("__builtin__", "builtins")
        if known not in _ALLOWED:
            raise UserError(f"it asks for {module}.{name}, and only arrays and plain values are read.")
        # A pickle can set attributes on whatever it is handed, so it is handed nothing that lasts.
        return lambda *arguments: _ALLOWED[known](*arguments)


def _unpickle(file: IO[bytes]) -> Any:
    """With real arrays in the place of their stand-ins. Python 2's strings are read as Latin-1."""
    return _with_arrays(_Unpickler(file, encoding="latin1").load(), {})


def _with_arrays(value: Any, seen: dict[int, Any]) -> Any:
    """A small pickle can refer to one list any number of times, so each container is walked once."""
    if not isinstance(value, dict | list | tuple):
        return value.array if isinstance(value, _Array) else value
    if id(value) not in seen:
        if isinstance(value, dict):
            seen[id(value)] = {key: _with_arrays(item, seen) for key, item in value.items()}
        else:
            seen[id(value)] = [_with_arrays(item, seen) for item in value]
    return seen[id(value)]
