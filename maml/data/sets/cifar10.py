"""CIFAR-10 (Krizhevsky, 2009), from a copy on disk or a download."""

import gzip
import io
import logging
import os
import tarfile
import zlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import IO

import numpy as np

from maml.data.io.download import data_root, download, writable_root
from maml.data.io.files import naming
from maml.data.io.images import check_image_shape
from maml.data.io.pickles import load_plain_pickle
from maml.data.sampling.samples import Part, SampleSet, from_parts
from maml.errors import UserError

URL = "https://www.cs.toronto.edu/~kriz"
MD5 = "c58f30108f718f92721af3b95e74349a"
CLASSES = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")

_BATCHES = (*(f"data_batch_{number}" for number in range(1, 6)), "test_batch")
_FOLDERS = ("", "cifar10", "cifar-10", "CIFAR10", "CIFAR-10", "cifar")
_UNPACKED = ("cifar-10-batches-py", "cifar-10-batches-bin", "")
_DOWNLOAD = "cifar-10-python.tar.gz"
_ARCHIVES = (_DOWNLOAD, "cifar-10-binary.tar.gz", "cifar-10-python.tar", "cifar-10-binary.tar")
_PIXELS = 3 * 32 * 32
_MAX_BYTES = 500_000_000

log = logging.getLogger(__name__)


def load_cifar10(root: str | Path | None = None, *, size: int = 32) -> SampleSet:
    """Load CIFAR-10 (Krizhevsky, 2009), colour photographs of ten classes, as samples for a GAN.

    A copy is the six Python or binary batches, loose or in cifar-10-batches-py or cifar-10-batches-bin, or
    either published archive. It is looked for in `root` and in its subfolders cifar10, cifar-10, CIFAR10,
    CIFAR-10 and cifar, and downloaded if there is none. No code in a pickled batch is run. A copy with other
    counts than the published ones is used with a warning.

    Args:
        root: The folder, or the archive itself. By default it is $MAML_DATA, or else the user's cache folder.
        size: The pixels on each side of an image.

    Returns:
        A `SampleSet` with 45,000 images for training, 5,000 for validation and the 10,000 test images.
    """
    check_image_shape(size, 3)
    folder = data_root(root)
    paths = _find(folder) or _download(folder)
    copy = paths[0] if len(paths) == 1 else paths[0].parent
    log.info("Reading CIFAR-10 from %s", copy)
    try:
        batches = {name.removesuffix(".bin"): _read_batch(name, file) for name, file in _open(paths)}
        if missing := [name for name in _BATCHES if name not in batches]:
            raise UserError(f"It lacks {', '.join(missing)}.")
    except (UserError, OSError, EOFError, tarfile.TarError, zlib.error) as error:
        raise UserError(
            f"The copy of CIFAR-10 at {copy} is incomplete or damaged.\n{error}\n"
            "Replace it with the published files, or remove it and it will be downloaded."
        ) from error
    *training, test = (batches[name] for name in _BATCHES)
    images, labels = (np.concatenate(arrays) for arrays in zip(*training, strict=True))
    if (len(labels), len(test[1])) != (50_000, 10_000):
        log.warning("%s differs from the published CIFAR-10, and is used as it is.", copy)
    return from_parts("cifar10", (images, labels), test, CLASSES, size=size, sources=paths)


def _find(root: Path) -> list[Path] | None:
    """The six batches, or one archive."""
    if os.path.isfile(root):
        return [root]
    for folder in _FOLDERS:
        for unpacked in _UNPACKED:
            for suffix in ("", ".bin"):
                paths = [root / folder / unpacked / f"{name}{suffix}" for name in _BATCHES]
                if all(map(os.path.isfile, paths)):
                    return paths
        for archive in _ARCHIVES:
            if os.path.isfile(root / folder / archive):
                return [root / folder / archive]
    return None


def _download(root: Path) -> list[Path]:
    folder = writable_root(root, "", "CIFAR-10")
    if earlier := _find(folder):
        return earlier
    try:
        download(f"{URL}/{_DOWNLOAD}", folder / _DOWNLOAD, md5=MD5)
    except UserError as error:
        raise UserError(
            f"There is no complete copy of CIFAR-10 in {root}.\n{error}\n"
            f"Try again, or fetch {_DOWNLOAD} or cifar-10-binary.tar.gz elsewhere and put it, packed or "
            f"unpacked with all six batches, in {root} (or set data.root or MAML_DATA to its folder).\n"
            "task=gan_toy needs no download."
        ) from error
    return [folder / _DOWNLOAD]


def _open(paths: list[Path]) -> Iterator[tuple[str, IO[bytes]]]:
    if len(paths) > 1:
        for path in paths:
            with path.open("rb") as batch:
                yield path.name, batch
        return
    with paths[0].open("rb") as raw:
        stream = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
        with tarfile.open(fileobj=stream, mode="r:") as archive:
            for member in archive:
                if member.offset_data + member.size > _MAX_BYTES:
                    raise UserError(f"It unpacks to more than the limit of {_MAX_BYTES:,} bytes.")
                name = PurePosixPath(member.name).name
                if name.removesuffix(".bin") in _BATCHES and member.isfile():
                    yield name, archive.extractfile(member) or io.BytesIO()
        # tarfile stops short of the end, where gzip tests its checksum.
        stream.read(1 << 20)


def _read_batch(name: str, file: IO[bytes]) -> Part:
    with naming(name):
        data = file.read(_MAX_BYTES + 1)
        if len(data) > _MAX_BYTES:
            raise UserError(f"it is over the limit of {_MAX_BYTES:,} bytes.")
        images, labels = _from_records(data) if name.endswith(".bin") else _from_pickle(data)
        if not len(labels) or not np.isin(labels, range(len(CLASSES))).all():
            raise UserError("it does not hold labels from 0 to 9.")
    return images.reshape(-1, 3, 32, 32), labels.astype(np.int64)


def _from_records(data: bytes) -> Part:
    if len(data) % (1 + _PIXELS):
        raise UserError("it ends in the middle of an image.")
    records = np.frombuffer(data, np.uint8).reshape(-1, 1 + _PIXELS)
    return records[:, 1:], records[:, 0]


def _from_pickle(data: bytes) -> Part:
    batch = load_plain_pickle(io.BytesIO(data))
    try:
        images, labels = (np.asarray(batch.get(key, batch.get(key.encode()))) for key in ("data", "labels"))
    except (AttributeError, ValueError) as error:
        raise UserError("it is not a dict of data and labels.") from error
    if images.dtype != np.uint8 or labels.ndim != 1 or images.shape != (len(labels), _PIXELS):
        raise UserError(f"it does not hold data, {_PIXELS} bytes an image, and as many labels.")
    return images, labels
