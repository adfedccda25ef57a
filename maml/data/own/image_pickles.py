"""The two forms of pickle in which mini-ImageNet and CIFAR-FS are passed around, one file for each split."""

import io
import logging
import posixpath
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from maml.data.io.cache import cached, digest
from maml.data.io.files import fingerprint, open_files
from maml.data.io.image_files import warn_left_out
from maml.data.io.images import DECODER_VERSION, MAX_PIXELS, ImageFormat, to_pixels
from maml.data.io.marks import mark
from maml.data.io.pickles import load_plain_pickle
from maml.data.own.layouts import LabelledImages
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


def list_pickles(source: Path, pickles: Mapping[str, str]) -> LabelledImages:
    """The images of each split's file, numbered in one run. Once they are cached, no pickle is opened."""
    paths = [source / name for name in pickles.values()] if source.is_dir() else [source]
    stamp = digest([str(DECODER_VERSION), *pickles.values(), *map(fingerprint, paths)])
    entry = f"pickles-{digest([str(source.resolve()), *pickles.values()])[:16]}"

    def describe() -> list[np.ndarray]:
        rows = [
            (split, label, f"{name}[{place}]", mark(image))
            for split, name in pickles.items()
            for place, (image, label) in enumerate(zip(*_load(source, name), strict=True))
        ]
        return [np.array(rows)]

    def decode(form: ImageFormat) -> Iterator[np.ndarray]:
        log.info("Decoding the pickles in %s; later runs will use the cache.", source)
        for name in pickles.values():
            for image in _load(source, name)[0]:
                yield to_pixels(Image.fromarray(image), form.size, form.channels)[None]

    splits, labels, names, marks = cached(f"{entry}-labels", stamp, describe).T.tolist()
    classes = grouped(zip(splits, labels, names, strict=True)).values()
    # Numbers that start again in each file, and run to different ends, cannot mean the same classes.
    if len(set(map(len, classes))) > 1 and all({*one} == {*map(str, range(len(one)))} for one in classes):
        log.warning("Each pickle in %s numbers its classes from 0; they are taken to differ.", source)
        labels = [f"{split} {label}" for split, label in zip(splits, labels, strict=True)]
    unlabelled = [name for name, label in zip(names, labels, strict=True) if not label]
    warn_left_out(unlabelled, f"images in {source} that no class lists")
    return LabelledImages(
        source,
        grouped((splits[row], label, row) for row, label in enumerate(labels) if label),
        names,
        stamp,
        lambda form: cached(f"{entry}-{form.channels}x{form.size}", stamp, lambda: decode(form)),
        lambda groups: [[marks[row] for row in rows] for rows in groups],
    )


def _load(source: Path, name: str) -> tuple[np.ndarray, list[str]]:
    try:
        if source.is_dir():
            with (source / name).open("rb") as file:
                return _contents(load_plain_pickle(file))
        with open_files(source) as files:
            return _contents(load_plain_pickle(io.BytesIO(files[name]())))
    except (UserError, OSError) as error:
        raise UserError(
            f"{name} in {source} cannot be used: {error}\n"
            "Replace it with the published file, or save its images in one folder per class."
        ) from error


def _contents(value: Any) -> tuple[np.ndarray, list[str]]:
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
