"""Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017), from a copy on disk or a download."""

import itertools
import tempfile
from functools import partial
from pathlib import Path

from maml.data.io.download import data_root, find_copy, obtain
from maml.data.io.images import check_image_shape
from maml.data.sampling.samples import SampleSet
from maml.data.sets.published import Part, load_published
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
# An archive comes first, since the unpacking beside it may have been cut short.
_LAYOUTS = list(itertools.product(*((f"{name}.gz", name, name.replace("-idx", ".idx")) for name in MD5)))
_FIRST_LABELS_OF_MNIST = [5, 0, 4, 1, 9, 2, 1, 3, 1, 4]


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
    sums = {f"{name}.gz": md5 for name, md5 in MD5.items()}
    find = partial(find_copy, folders=_FOLDERS, layouts=_LAYOUTS)
    debian = [] if root or find(folder) else find(DEBIAN_FOLDER)
    paths = debian or obtain("Fashion-MNIST", folder, find, URL, sums, _TORCHVISION_FOLDER)
    return load_published("fashion_mnist", paths, _read, CLASSES, size, (60_000, 10_000))


def _read(paths: list[Path]) -> list[Part]:
    from torchvision.datasets.mnist import read_image_file, read_label_file
    from torchvision.datasets.utils import extract_archive

    with tempfile.TemporaryDirectory() as folder:
        files = [str(extract_archive(path, folder) if path.suffix == ".gz" else path) for path in paths]
        parts = [
            (read_image_file(images)[:, None].numpy(), read_label_file(labels).numpy())
            for images, labels in (files[:2], files[2:])
        ]
    if parts[0][1][:10].tolist() == _FIRST_LABELS_OF_MNIST:
        raise UserError("It holds MNIST's digits, whose files have the same names. Set another data.root.")
    return parts
