"""The two forms of pickle in which mini-ImageNet and CIFAR-FS are passed around, one file for each split."""

import io
import logging
import posixpath
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from maml.data.io.cache import Arrays, cached, cached_rows, digest
from maml.data.io.files import fingerprint, open_files
from maml.data.io.images import DECODER_VERSION, MAX_PIXELS, to_pixels
from maml.data.io.marks import Marks, cached_marks, mark
from maml.data.io.pickles import load_plain_pickle
from maml.data.sampling.class_splits import Splits, grouped, split_in
from maml.errors import UserError

log = logging.getLogger(__name__)


def is_pickle_name(name: str) -> bool:
    return name.lower().endswith((".pkl", ".pickle"))


def find_pickles(source: Path, names: Iterable[str]) -> dict[str, str]:
    """The pickle of each split among `names`."""
    found: dict[str, str] = {}
    for name in sorted(filter(is_pickle_name, names)):
        # MetaOptNet's train_phase_val and train_phase_test, more images of the training classes, tell none.
        stem = posixpath.basename(name).lower().replace("train_phase_train", "train")
        if (told := split_in(stem)) and found.setdefault(told[0], name) != name:
            raise UserError(
                f"In {source}, {found[told[0]]} and {name} both give the {told[0]} split. "
                "Set data.root to a folder with one set of pickles."
            )
    return found


@dataclass(frozen=True)
class PickledImages:
    """The images of all the files, numbered in one run. Once they are cached, no pickle is opened."""

    source: Path
    names: Mapping[str, str]

    def stamp(self) -> str:
        folder = self.source.is_dir()
        paths = [self.source / name for name in self.names.values()] if folder else [self.source]
        return digest([str(DECODER_VERSION), *self.names.values(), *map(fingerprint, paths)])

    def index(self) -> tuple[Splits[int], list[str]]:
        """The rows by split and class, and a name for each row."""

        def decode() -> Arrays:
            return {split: self._load(name)[1] for split, name in self.names.items()}

        labels = cached(f"{self._cache_name()}-labels", self.stamp(), decode)
        classes = [set(found.tolist()) for found in labels.values()]
        # Numbers that start again in each file, and run to different ends, cannot mean the same classes.
        restart = len(set(map(len, classes))) > 1 and all(
            found == set(map(str, range(len(found)))) for found in classes
        )
        if restart:
            log.warning(
                "Each pickle in %s numbers its classes from 0; they are taken to differ.", self.source
            )
        rows = [(split, *row) for split in self.names for row in enumerate(labels[split].tolist())]
        if unlabelled := sum(not label for *_, label in rows):
            log.warning("Left out %d images in %s that no class lists.", unlabelled, self.source)
        splits = grouped(
            (split, f"{split} {label}" if restart else label, row)
            for row, (split, _, label) in enumerate(rows)
            if label
        )
        return splits, [f"{self.names[split]}[{place}]" for split, place, _ in rows]

    def read(self, count: int, size: int, channels: int) -> np.ndarray:
        """Read-only, memory-mapped bytes (count, channels, size, size)."""

        def decode() -> Iterator[np.ndarray]:
            log.info("Decoding the pickles in %s; later runs will use the cache.", self.source)
            for name in self.names.values():
                for image in self._load(name)[0]:
                    yield to_pixels(Image.fromarray(image), size, channels)

        name = f"{self._cache_name()}-{channels}x{size}"
        return cached_rows(name, self.stamp(), (count, channels, size, size), decode)

    def marks(self) -> Marks:
        def every_mark() -> list[str]:
            return [mark(image) for name in self.names.values() for image in self._load(name)[0]]

        return cached_marks(self.source, self.stamp, every_mark)

    def _cache_name(self) -> str:
        return f"pickles-{digest([str(self.source.resolve()), *self.names.values()])[:16]}"

    def _load(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        try:
            if self.source.is_dir():
                with (self.source / name).open("rb") as file:
                    return _contents(load_plain_pickle(file))
            with open_files(self.source) as files:
                return _contents(load_plain_pickle(io.BytesIO(files[name]())))
        except (UserError, OSError) as error:
            raise UserError(
                f"{name} in {self.source} cannot be used: {error}\n"
                "Replace it with the published file, or save its images in one folder per class."
            ) from error


def _contents(value: Any) -> tuple[np.ndarray, np.ndarray]:
    """Images with channels last, and each one's class as text, which is empty if it has none."""
    fields = {_text(key): item for key, item in value.items()} if isinstance(value, dict) else {}
    if "image_data" in fields and isinstance(fields.get("class_dict"), dict):
        images = _images(fields["image_data"])
        labels = [""] * len(images)
        for name, rows in fields["class_dict"].items():
            for row in _listed(rows, f"the class {_text(name)}"):
                if not isinstance(row, int) or not 0 <= row < len(images) or labels[row]:
                    raise UserError(f"the class {_text(name)} lists row {row!r}, which is absent or taken.")
                labels[row] = _text(name)
    elif "data" in fields and "labels" in fields:
        images = _images(fields["data"])
        numbers = fields.get("catname2label")
        names = {_text(n): _text(name) for name, n in numbers.items()} if isinstance(numbers, dict) else {}
        labels = [names.get(label, label) for label in map(_text, _listed(fields["labels"], "labels"))]
        if len(labels) != len(images):
            raise UserError(f"it has {len(images):,} images and {len(labels):,} labels.")
    else:
        holds = f"the keys {', '.join(fields)}" if fields else f"a {type(value).__name__}"
        raise UserError(f"it holds {holds}, and needs image_data and class_dict, or data and labels.")
    return images, np.array(labels)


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
    if images.shape[1] * images.shape[2] > MAX_PIXELS:
        raise UserError(f"its images are over the limit of {MAX_PIXELS:,} pixels.")
    return images


def _listed(value: Any, what: str) -> list[Any]:
    if isinstance(value, np.ndarray):
        return value.ravel().tolist()
    if not isinstance(value, list | tuple):
        raise UserError(f"{what} is a {type(value).__name__}, not a list.")
    return list(value)


def _text(value: Any) -> str:
    return value.decode("latin1") if isinstance(value, bytes) else str(value)
