"""The support and query images of a prediction, from folders or zip archives."""

import math
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import torch
from torch import Tensor

from maml.data.io.files import empty_folders, open_files, single_file
from maml.data.io.image_files import decode_images, list_images
from maml.data.io.images import ImageFormat, is_image_name
from maml.data.io.text_files import as_typed
from maml.errors import UserError, some_of

_LAYOUT = "Give each label a folder of its own, as in support/cat/1.png and support/dog/1.png."


@dataclass(frozen=True)
class DecodedImages:
    """A model's inputs, kept on disk: they are read once for each group of classes, and may be many."""

    names: Sequence[str]
    image_format: ImageFormat
    file: IO[bytes]

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, rows: slice) -> Tensor:
        start, stop, _ = rows.indices(len(self))
        shape = (self.image_format.channels, self.image_format.size, self.image_format.size)
        self.file.seek(start * math.prod(shape))
        data = bytearray(self.file.read((stop - start) * math.prod(shape)))
        pixels = torch.frombuffer(data, dtype=torch.uint8).view(-1, *shape)
        return (255 - pixels if self.image_format.invert else pixels).float().div_(255)


@contextmanager
def open_support(source: Path, image_format: ImageFormat) -> Iterator[tuple[DecodedImages, list[str]]]:
    """The images in ``source/LABEL/``, at any depth, and their labels."""
    names = list_images(source)
    parts, around = [name.split("/") for name in names], 0
    # Zipping a folder puts its name before every path.
    while not source.is_dir() and all(len(part) > 2 and part[0] == parts[0][0] for part in parts):
        parts, around = [part[1:] for part in parts], around + 1
    if loose := [name for name, part in zip(names, parts, strict=True) if len(part) == 1]:
        raise UserError(
            f"{len(loose):,} of the {len(names):,} images in {source} have no label:\n"
            f"{some_of(loose)}\n{_LAYOUT}"
        )
    labels = [as_typed(part[0]) for part in parts]
    if empty := [folder for folder in empty_folders(source, names) if folder.count("/") == around]:
        raise UserError(
            f"{len(empty):,} of the labels in {source} have no image:\n{some_of(empty)}\n"
            "Add an example to each folder, or remove it."
        )
    if len(set(labels)) == 1:
        raise UserError(f"{source} has only the label {labels[0]!r}, and a choice needs two. {_LAYOUT}")
    with _decoded(source, names, image_format) as images:
        yield images, labels


@contextmanager
def open_queries(source: Path, image_format: ImageFormat) -> Iterator[DecodedImages]:
    """The images at any depth in ``source``, or the one image that it is."""
    names = [source.name] if _is_one_image(source) else list_images(source)
    with _decoded(source, names, image_format) as images:
        yield images


@contextmanager
def _decoded(source: Path, names: Sequence[str], image_format: ImageFormat) -> Iterator[DecodedImages]:
    with tempfile.TemporaryFile() as spool:
        alone = _is_one_image(source)
        with nullcontext({source.name: single_file(source)}) if alone else open_files(source) as files:
            size, channels = image_format.size, image_format.channels
            try:
                for pixels in decode_images(source, files, names, size=size, channels=channels):
                    spool.write(pixels.tobytes())
                spool.flush()
            except OSError as error:
                raise UserError(
                    f"Cannot keep the decoded images in {tempfile.gettempdir()}: {error.strerror}. "
                    "Set TMPDIR to another folder."
                ) from error
        yield DecodedImages(names, image_format, spool)


def _is_one_image(source: Path) -> bool:
    return source.is_file() and is_image_name(source.name)
