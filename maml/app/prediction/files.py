"""The support and query images of a prediction, from folders or zip archives."""

import tempfile
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from maml.data.io.files import Files, empty_folders, open_files, read_file, refuse_all
from maml.data.io.image_files import decode_images, list_images
from maml.data.io.images import ImageFormat, is_image_name
from maml.data.io.text_files import as_typed
from maml.errors import UserError

_LAYOUT = "Give each label a folder of its own, as in support/cat/1.png and support/dog/1.png."


@dataclass(frozen=True)
class LazyInputs:
    """A model's inputs, fetched a slice at a time, as all of them together may not fit in memory."""

    count: int
    fetch: Callable[[slice], Tensor]

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, rows: slice) -> Tensor:
        return self.fetch(rows)


Inputs = Tensor | LazyInputs


def read_support(source: Path, image_format: ImageFormat) -> tuple[LazyInputs, list[str]]:
    """The images in ``source/LABEL/``, at any depth, and their labels."""
    names = list_images(source)
    parts, around = [name.split("/") for name in names], 0
    # Zipping a folder puts its name before every path.
    while not source.is_dir() and all(len(part) > 2 and part[0] == parts[0][0] for part in parts):
        parts, around = [part[1:] for part in parts], around + 1
    loose = [name for name, part in zip(names, parts, strict=True) if len(part) == 1]
    refuse_all(loose, f"of the {len(names):,} images in {source} have no label", _LAYOUT)
    labels = [as_typed(part[0]) for part in parts]
    empty = [folder for folder in empty_folders(source, names) if folder.count("/") == around]
    refuse_all(
        empty, f"of the labels in {source} have no image", "Add an example to each folder, or remove it."
    )
    if len(set(labels)) == 1:
        raise UserError(f"{source} has only the label {labels[0]!r}, and a choice needs two. {_LAYOUT}")
    with open_files(source) as files:
        return _decoded(source, files, names, image_format), labels


def read_queries(source: Path, image_format: ImageFormat) -> tuple[LazyInputs, list[str]]:
    """The images at any depth in ``source``, or the one image that it is, and their names."""
    if source.is_file() and is_image_name(name := source.name):
        return _decoded(source, {name: lambda: read_file(source)}, [name], image_format), [name]
    names = list_images(source)
    with open_files(source) as files:
        return _decoded(source, files, names, image_format), names


def _decoded(source: Path, files: Files, names: Sequence[str], image_format: ImageFormat) -> LazyInputs:
    """The pixels are kept in a temporary file, since they are read once for each group of classes."""
    size, channels = image_format.size, image_format.channels
    spool = tempfile.TemporaryFile()  # noqa: SIM115

    def fetch(rows: slice) -> Tensor:
        start, stop, _ = rows.indices(len(names))
        spool.seek(start * channels * size**2)
        data = bytearray(spool.read((stop - start) * channels * size**2))
        pixels = torch.frombuffer(data, dtype=torch.uint8).view(-1, channels, size, size)
        return (255 - pixels if image_format.invert else pixels).float().div_(255)

    # The raw file, because closing the buffer would try again to write to a full disk.
    weakref.finalize(fetch, spool.raw.close)
    try:
        for pixels in decode_images(source, files, names, size=size, channels=channels):
            spool.write(pixels.tobytes())
        spool.flush()
    except OSError as error:
        raise UserError(
            f"Cannot keep the decoded images in {tempfile.gettempdir()}: {error.strerror}. "
            "Set TMPDIR to another folder."
        ) from error
    return LazyInputs(len(names), fetch)
