"""A user's own images, as samples for a GAN."""

import itertools
import logging
import unicodedata
from pathlib import Path

import numpy as np

from maml.data.io.image_files import list_files, list_images, warn_of_empty_folders
from maml.data.io.images import ImageFormat
from maml.data.sampling.class_splits import SPLIT_OF_WORD
from maml.data.sampling.samples import SampleSet, from_images, held_out_count, split_by_name
from maml.errors import UserError, some_of

log = logging.getLogger(__name__)


def load_image_folder(root: str | Path | None, *, size: int, channels: int) -> SampleSet:
    """Make a GAN's samples from every image in a folder or a zip archive, at any depth.

    The classes are the outermost folders that tell the images apart. If some images lie outside them, there
    are no classes. Folders such as train and test are pooled and split anew. Both cases give a warning.

    Args:
        root: The folder or the archive.
        size: Images are cropped to their central square and resized to this many pixels a side.
        channels: 1 for grey, or 3 for colour.

    Returns:
        A `SampleSet`. Validation and the test each hold a tenth of the images, and at most 5,000.
    """
    form = ImageFormat(size, channels)
    if not root:
        raise UserError("Set data.root to your folder of images, or to a zip archive of one.")
    source = Path(root).expanduser().absolute()
    names = list_images(source)
    held_out = held_out_count(len(names), str(source))
    # macOS stores accents apart from their letters, and an archive often adds a folder around everything.
    paths = _less_shared_folders([unicodedata.normalize("NFC", name).split("/") for name in names])
    classes, labels = _label(source, paths)
    if classes:
        warn_of_empty_folders(source, names)
    rows = split_by_name(["/".join(path) for path in paths], labels, held_out)
    images = list_files(source, names)
    return from_images(source.resolve().name, images.read(form), labels, classes, rows, images.marks)


def _label(source: Path, paths: list[list[str]]) -> tuple[list[str], np.ndarray]:
    if all(path[0].lower() in SPLIT_OF_WORD for path in paths):
        log.warning(
            "The split folders in %s are pooled and split anew. To use one, set data.root to it.", source
        )
        paths = _less_shared_folders([path[1:] for path in paths])
    if loose := [path[0] for path in paths if len(path) == 1]:
        if len(loose) < len(paths):
            log.warning(
                "%s is read without classes, because its class folders leave out %d of its images:\n%s",
                *(source, len(loose), some_of(loose)),
            )
        return [], np.zeros(len(paths), np.int64)
    classes, labels = np.unique([path[0] for path in paths], return_inverse=True)
    return classes.tolist(), labels


def _less_shared_folders(paths: list[list[str]]) -> list[list[str]]:
    levels = zip(*(path[:-1] for path in paths), strict=False)
    shared = len(list(itertools.takewhile(lambda level: len(set(level)) == 1, levels)))
    return [path[shared:] for path in paths]
