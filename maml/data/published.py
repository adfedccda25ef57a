"""Samples from a published set that comes as a training part and a test part."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from maml.data.cache import cached_rows, digest
from maml.data.files import fingerprint
from maml.data.images import DECODER_VERSION, to_pixels
from maml.data.samples import SampleSet, from_images, held_out_count

# Bytes of shape (images, channels, side, side), and their labels.
Part = tuple[np.ndarray, np.ndarray]


def from_parts(
    name: str, train: Part, test: Part, classes: Sequence[str], *, size: int, sources: Sequence[Path]
) -> SampleSet:
    """Validation takes the end of the training part. `sources` are the files that the parts came from."""
    published, labels = (np.concatenate(pair) for pair in zip(train, test, strict=True))
    count, channels, side = published.shape[:3]

    def resize() -> Iterator[np.ndarray]:
        for image in published.transpose(0, 2, 3, 1):
            yield to_pixels(Image.fromarray(image[..., 0] if channels == 1 else image), size, channels)

    images = published
    if size != side:
        images = cached_rows(
            f"{name}-{digest(str(source.resolve()) for source in sources)[:16]}-{size}",
            f"{DECODER_VERSION} {digest(map(fingerprint, sources))}",
            (count, channels, size, size),
            resize,
        )
    end = len(train[0])
    start = end - held_out_count(end, f"The training part of {name}")
    rows = {"train": np.arange(start), "validation": np.arange(start, end), "test": np.arange(end, count)}
    return from_images(name, images, labels, classes, rows)
