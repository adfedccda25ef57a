"""CIFAR-10 (Krizhevsky, 2009), from a copy on disk or a download."""

import os
import tarfile
import tempfile
from pathlib import Path

import numpy as np

from maml.data.io.download import data_root, find_copy, obtain
from maml.data.io.images import check_image_shape
from maml.data.sampling.samples import SampleSet
from maml.data.sets.published import Part, load_published

URL = "https://www.cs.toronto.edu/~kriz"
MD5 = "c58f30108f718f92721af3b95e74349a"
CLASSES = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")

_BATCHES = (*(f"data_batch_{number}" for number in range(1, 6)), "test_batch")
_FOLDERS = ("", "cifar10", "cifar-10", "CIFAR10", "CIFAR-10", "cifar")
_DOWNLOAD = "cifar-10-python.tar.gz"
_LAYOUTS = [
    *(
        [os.path.join(folder, name + suffix) for name in _BATCHES]
        for folder in ("cifar-10-batches-py", "cifar-10-batches-bin", "")
        for suffix in ("", ".bin")
    ),
    *([f"cifar-10-{kind}.{suffix}"] for suffix in ("tar.gz", "tar") for kind in ("python", "binary")),
]


def load_cifar10(root: str | Path | None = None, *, size: int = 32) -> SampleSet:
    """Load CIFAR-10 (Krizhevsky, 2009), colour photographs of ten classes, as samples for a GAN.

    A copy is the six Python or binary batches, loose or in cifar-10-batches-py or cifar-10-batches-bin, or
    either published archive. It is looked for in `root` and in its subfolders cifar10, cifar-10, CIFAR10,
    CIFAR-10 and cifar, and downloaded if there is none. The Python batches are pickles, so torchvision opens
    them only if they, and batches.meta beside them, have the published MD5 sums.

    Args:
        root: The folder, or the archive itself. By default it is $MAML_DATA, or else the user's cache folder.
        size: The pixels on each side of an image.

    Returns:
        A `SampleSet` with 45,000 images for training, 5,000 for validation and the 10,000 test images.
    """
    check_image_shape(size, 3)
    paths = obtain("CIFAR-10", data_root(root), _find, URL, {_DOWNLOAD: MD5}, "")
    return load_published("cifar10", paths, _read, CLASSES, size, (50_000, 10_000))


def _find(root: Path) -> list[Path]:
    """The six batches, or one archive."""
    return [root] if os.path.isfile(root) else find_copy(root, _FOLDERS, _LAYOUTS)


def _read(paths: list[Path]) -> list[Part]:
    if len(paths) == 1:
        with tempfile.TemporaryDirectory() as folder, tarfile.open(paths[0]) as archive:
            for member in archive:
                # By its name alone, so that nothing is written outside the folder.
                if member.isfile() and (file := archive.extractfile(member)):
                    Path(folder, Path(member.name).name).write_bytes(file.read())
            archive.fileobj.read(-1)  # tarfile stops short of the end, where gzip tests its checksum.
            suffix = ".bin" * any(Path(folder).glob("*.bin"))
            return _read([Path(folder, name + suffix) for name in _BATCHES])
    if paths[0].suffix == ".bin":  # A record is a label and then the pixels.
        batches = [np.fromfile(path, np.uint8).reshape(-1, 1 + 3 * 32 * 32) for path in paths]
        return [(x[:, 1:].reshape(-1, 3, 32, 32), x[:, 0]) for x in (np.vstack(batches[:-1]), batches[-1])]

    from torchvision.datasets import CIFAR10

    in_folder = type("CIFAR10", (CIFAR10,), {"base_folder": ""})
    parts = (in_folder(paths[0].parent, train=train) for train in (True, False))
    return [(part.data.transpose(0, 3, 1, 2), np.array(part.targets)) for part in parts]
