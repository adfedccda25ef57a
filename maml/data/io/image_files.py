"""Decode many images from a folder or a zip archive, through the cache."""

import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from tqdm import tqdm

from maml.data.io.cache import cached, digest
from maml.data.io.files import Files, empty_folders, fingerprint, hidden_files, open_files
from maml.data.io.images import DECODER_VERSION, MAX_BYTES, check_image_shape, decode_image, is_image_name
from maml.errors import UserError, some_of
from maml.validation import did_you_mean

_THREADS = 4
_CHUNK = 64

log = logging.getLogger(__name__)


def list_images(source: Path) -> list[str]:
    """The sorted names of the images at any depth in `source`. Other files are named in a warning."""
    check_exists(source, "images")
    with open_files(source) as files:
        names = sorted(files)
    images = [name for name in names if is_image_name(name)]
    others = [name for name in names if not is_image_name(name)]
    warn_of_hidden_images(source)
    if not images:
        holds = f" Its files are:\n{some_of(others)}" if others else ""
        raise UserError(f"{source} holds no images (.png, .jpg and the like).{holds}")
    warn_left_out(others, f"of the {len(names)} files in {source}, for want of an image's extension")
    return images


def check_exists(source: Path, content: str) -> None:
    if not os.path.exists(source):
        beside = (
            os.listdir(source.parent) if os.access(source.parent, os.R_OK) and source.parent.is_dir() else []
        )
        advice = f"{did_you_mean(source.name, beside)} Give a folder of {content}, or a zip archive of one."
        raise UserError(f"{source} does not exist. {advice.lstrip()}")


def warn_of_empty_folders(source: Path, images: Iterable[str]) -> None:
    """Each may be a class whose copying failed."""
    warn_left_out(empty_folders(source, images), f"of the folders in {source}, as they hold no images")


def warn_of_hidden_images(source: Path) -> None:
    hidden = sorted(filter(is_image_name, hidden_files(source)))
    warn_left_out(hidden, f"images in {source}, as a dot before a name hides it. To use them, rename it")


def warn_left_out(names: Sequence[str], what: str) -> None:
    if names:
        log.warning("Left out %d %s:\n%s", len(names), what, some_of(names))


def images_stamp(source: Path, names: Sequence[str]) -> str:
    """Changes whenever decoding these images might give other pixels."""
    return f"{DECODER_VERSION} {fingerprint(source)} {digest(names)}"


def read_images(source: Path, names: Sequence[str], *, size: int, channels: int) -> np.ndarray:
    """Read-only, memory-mapped bytes (names, channels, size, size), decoded once and again after a change.

    Each source has one cache entry for each size and channel count, so ask for all its images at once.
    """
    check_image_shape(size, channels)

    def decode() -> Iterator[np.ndarray]:
        log.info("Decoding %d images in %s; later runs will use the cache.", len(names), source)
        with open_files(source) as files:
            yield from (
                one[None] for one in decode_images(source, files, names, size=size, channels=channels)
            )

    entry = f"images-{digest([str(source.resolve())])[:16]}-{channels}x{size}"
    return cached(entry, images_stamp(source, names), decode)


def decode_images(
    source: Path, files: Files, names: Sequence[str], *, size: int, channels: int
) -> Iterator[np.ndarray]:
    """Each image in turn, without the cache. All that cannot be used are named in one error at the end."""

    def decode(name: str) -> np.ndarray | str:
        if name not in files:
            return f"{name}: there is no such file."
        try:
            return decode_image(files[name](MAX_BYTES), size, channels)
        except UserError as error:
            return f"{name}: {error}"

    faults = []
    with (
        ThreadPoolExecutor(min(_THREADS, os.cpu_count() or 1)) as pool,
        tqdm(desc="Decoding images", total=len(names), leave=False, disable=None) as bar,
    ):
        # In chunks, or the threads would run ahead of the disk and fill the memory.
        for start in range(0, len(names), _CHUNK):
            for result in pool.map(decode, names[start : start + _CHUNK]):
                bar.update()
                if isinstance(result, str):
                    faults.append(result)
                elif not faults:
                    yield result
    if faults:
        raise UserError(
            f"{len(faults):,} of the {len(names):,} images in {source} cannot be used:\n{some_of(faults)}\n"
            "Remove each one, or save it again as a PNG or JPEG."
        )
