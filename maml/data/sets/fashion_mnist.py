"""Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017), from a copy on disk or a download."""

import gzip
import logging
import math
import os
import struct
import zlib
from pathlib import Path

import numpy as np

from maml.data.io.download import data_root, download, writable_root
from maml.data.io.images import check_image_shape
from maml.data.sampling.samples import Part, SampleSet, from_parts
from maml.errors import UserError

URL = "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com"
MD5 = {
    "train-images-idx3-ubyte": "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
    "train-labels-idx1-ubyte": "25c81989df183df01b3e8a0aad5dffbe",
    "t10k-images-idx3-ubyte": "bef4ecab320f06d8554ea6380940ec79",
    "t10k-labels-idx1-ubyte": "bb300cfdad3c16e7a12a480ee83cd310",
}
CLASSES = (
    *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
    *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
)
DEBIAN_FOLDER = Path("/usr/share/datasets/fashion-mnist")

_TORCHVISION_FOLDER = "FashionMNIST/raw"
# The root itself comes late, because MNIST and its other look-alikes use the same four file names.
_FOLDERS = (_TORCHVISION_FOLDER, "FashionMNIST", "fashion-mnist", "fashion_mnist", "data/fashion", "", "raw")
_MAX_BYTES = 500_000_000
_FIRST_LABELS = [9, 0, 0, 3, 0, 2, 7, 2, 5, 5]
_FIRST_LABELS_OF_MNIST = [5, 0, 4, 1, 9, 2, 1, 3, 1, 4]

log = logging.getLogger(__name__)


def load_fashion_mnist(root: str | Path | None = None, *, size: int = 28) -> SampleSet:
    """Load Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017), grey garments of ten classes, for a GAN.

    A copy is the four IDX files, gzipped or not. It is looked for in the subfolders FashionMNIST/raw,
    FashionMNIST, fashion-mnist, fashion_mnist and data/fashion of `root`, then in `root` itself and in raw,
    and downloaded if there is none. MNIST's files have the same names, and are refused. A copy with other
    counts than the published ones is used with a warning.

    Args:
        root: The folder. By default it is $MAML_DATA, or else the user's cache folder. If no root is given,
            the copy from Debian's dataset-fashion-mnist is used before any download.
        size: The pixels on each side of an image.

    Returns:
        A `SampleSet` with 55,000 images for training, 5,000 for validation and the 10,000 test images.
    """
    check_image_shape(size, 1)
    folder = data_root(root)
    if os.path.isfile(folder):
        raise UserError(
            f"data.root must be the folder with Fashion-MNIST's four files, but {folder} is a file."
        )
    paths = _find(folder) or (None if root else _find(DEBIAN_FOLDER)) or _download(folder)
    log.info("Reading Fashion-MNIST from %s", paths[0].parent)
    train, test = _read_part(*paths[:2]), _read_part(*paths[2:])
    first = train[1][:10].tolist()
    if first == _FIRST_LABELS_OF_MNIST:
        raise UserError(
            f"{paths[0].parent} holds MNIST's digits, whose files have the same names as Fashion-MNIST's. "
            f"Set data.root to another folder, or put Fashion-MNIST in {folder / _TORCHVISION_FOLDER}."
        )
    if (first, len(train[1]), len(test[1])) != (_FIRST_LABELS, 60_000, 10_000):
        log.warning("%s differs from the published Fashion-MNIST, and is used as it is.", paths[0].parent)
    return from_parts("fashion_mnist", train, test, CLASSES, size=size, sources=paths)


def _find(root: Path) -> list[Path] | None:
    for folder in _FOLDERS:
        paths = [path for name in MD5 if (path := _find_file(root / folder, name))]
        if len(paths) == len(MD5):
            return paths
    return None


def _find_file(folder: Path, name: str) -> Path | None:
    # The archive comes first, since the unpacking beside it may have been cut short.
    spellings = (f"{name}.gz", name, name.replace("-idx", ".idx"))
    return next((folder / spelling for spelling in spellings if os.path.isfile(folder / spelling)), None)


def _download(root: Path) -> list[Path]:
    folder = writable_root(root, _TORCHVISION_FOLDER, "Fashion-MNIST") / _TORCHVISION_FOLDER
    paths = [_find_file(folder, name) or folder / f"{name}.gz" for name in MD5]
    try:
        for path, md5 in zip(paths, MD5.values(), strict=True):
            if not os.path.isfile(path):
                download(f"{URL}/{path.name}", path, md5=md5)
    except UserError as error:
        raise UserError(
            f"There is no complete copy of Fashion-MNIST in {root}.\n{error}\n"
            f"Try again, or put these four files, gzipped or not, in {root} (or set data.root or MAML_DATA "
            f"to their folder): {', '.join(MD5)}.\n"
            f"The Debian package dataset-fashion-mnist puts them in {DEBIAN_FOLDER}. "
            "task=gan_toy needs no download."
        ) from error
    return paths


def _read_part(images_path: Path, labels_path: Path) -> Part:
    images, labels = _read_idx(images_path, (28, 28)), _read_idx(labels_path, ())
    if len(images) != len(labels):
        raise _damaged(labels_path, f"it has {len(labels):,} labels for {len(images):,} images")
    if labels.max() >= len(CLASSES):
        raise _damaged(labels_path, f"it has the label {labels.max()}, and there are only ten classes")
    return images[:, None], labels


def _read_idx(path: Path, item: tuple[int, ...]) -> np.ndarray:
    axes = 1 + len(item)
    try:
        with path.open("rb") as raw:
            # Browsers sometimes unpack a download and keep its name.
            file = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
            magic, *shape = struct.unpack(f">{1 + axes}I", file.read(4 + 4 * axes))
            size = math.prod(shape)
            if magic != 0x800 + axes or tuple(shape[1:]) != item or not 0 < size <= _MAX_BYTES:
                raise _damaged(path, f"it is not an IDX file of {'28x28 images' if item else 'labels'}")
            # Reading past the end makes gzip test its checksum.
            data = file.read(size + 1)
    except (OSError, EOFError, zlib.error, struct.error) as error:
        raise _damaged(path, str(error)) from error
    if len(data) != size:
        raise _damaged(path, f"its length does not fit the {shape[0]:,} items that it declares")
    return np.frombuffer(data, np.uint8).reshape(shape)


def _damaged(path: Path, cause: str) -> UserError:
    return UserError(
        f"{path} cannot be used: {cause}.\n"
        "Replace it with Fashion-MNIST's published file, or remove it and it will be downloaded."
    )
