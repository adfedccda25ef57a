"""Samples from a data set that is published as a training part and a test part."""

import logging
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from maml.data.io.download import reading_copy
from maml.data.io.image_files import cache_of
from maml.data.io.images import to_pixels
from maml.data.io.marks import marks_of_rows
from maml.data.sampling.samples import SampleSet, from_images, held_out_count
from maml.errors import UserError

# Bytes of shape (images, channels, side, side), and their labels.
Part = tuple[np.ndarray, np.ndarray]

log = logging.getLogger(__name__)


def load_published(
    name: str,
    paths: list[Path],
    read: Callable[[list[Path]], list[Part]],
    classes: Sequence[str],
    size: int,
    counts: tuple[int, int],
) -> SampleSet:
    """Validation takes the end of the training part. `counts` are the published sizes of the two parts."""
    place = paths[0] if len(paths) == 1 else paths[0].parent
    log.info("Reading %s from %s", name, place)

    def decode() -> Iterator[np.ndarray]:
        with reading_copy(name, place):
            for part, (images, labels) in enumerate(read(paths)):
                if len(images) != len(labels) or labels.max() >= len(classes):
                    raise UserError(f"It needs one label from 0 to {len(classes) - 1} for each image.")
                fields = [("image", "u1", images.shape[1:]), ("label", "u1"), ("part", "u1")]
                yield np.rec.fromarrays([images, labels, np.full(len(labels), part)], dtype=fields)

    def resize() -> Iterator[np.ndarray]:
        for image in published.transpose(0, 2, 3, 1):
            yield to_pixels(Image.fromarray(image.squeeze()), size, published.shape[1])[None]

    cached = cache_of(paths, ())
    records = cached(name, decode)
    published, (end, tests) = records["image"], np.bincount(records["part"])
    if (end, tests) != counts:
        log.warning("%s differs from the published %s, and is used as it is.", place, name)
    images = published if size == published.shape[-1] else cached(f"{name}-{size}", resize)
    start = end - held_out_count(end, f"The training part of {name}")
    rows = {"train": np.arange(start), "validation": np.arange(start, end), "test": end + np.arange(tests)}
    return from_images(name, images, records["label"], classes, rows, partial(marks_of_rows, published))
