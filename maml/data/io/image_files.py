"""Decode many images from a folder or a zip archive, through the cache."""

import functools
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from tqdm import tqdm

from maml.data.io.cache import cached, digest
from maml.data.io.files import Files, empty_folders, fingerprint, open_files, refuse_all, warn_left_out
from maml.data.io.images import DECODER_VERSION, ImageFormat, decode_image, is_image_name
from maml.data.io.marks import Marks, mark
from maml.errors import UserError, some_of

_THREADS = 4
_CHUNK = 64

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ListedImages:
    """Images that are listed but not yet decoded, so that a mistake is found before that wait."""

    source: Path
    names: list[str]
    #: From `cache_of`.
    cached: Callable[..., np.ndarray]
    decode: Callable[[ImageFormat], Iterator[np.ndarray]]
    marks: Marks
    #: By split and class, rows of `names`.
    splits: dict[str, dict[str, list[int]]] = field(default_factory=dict)

    def read(self, form: ImageFormat) -> np.ndarray:
        """Read-only, mapped bytes (names, channels, size, size), decoded once and again after a change."""

        def decode() -> Iterator[np.ndarray]:
            log.info("Decoding %d images in %s; later runs will use the cache.", len(self.names), self.source)
            return (image[None] for image in self.decode(form))

        return self.cached(f"images-{form.channels}x{form.size}", decode)


def cache_of(paths: Sequence[Path], names: Iterable[str]) -> Callable[..., np.ndarray]:
    """`cached(name, decode)`, for whatever is derived from these images in `paths`."""
    place = digest(str(path.resolve()) for path in paths)[:16]
    stamp = digest([str(DECODER_VERSION), *map(fingerprint, paths), *names])
    return lambda name, decode: cached(f"{name}-{place}", stamp, decode)


def list_files(source: Path, names: list[str]) -> ListedImages:
    def decode(form: ImageFormat) -> Iterator[np.ndarray]:
        with open_files(source) as files:
            yield from decode_images(source, files, names, size=form.size, channels=form.channels)

    # Of the files' bytes. Pixels would depend on `size`, and on the version of the library that decodes them.
    def read_marks() -> list[np.ndarray]:
        with open_files(source) as files:
            return [np.array([mark(files[name]()) for name in names])]

    cache = cache_of([source], names)
    marks = functools.cache(lambda: cache("marks", read_marks))
    return ListedImages(source, names, cache, decode, lambda groups: [marks()[g].tolist() for g in groups])


def list_images(source: Path) -> list[str]:
    """The sorted names of the images at any depth in `source`. Other files are named in a warning."""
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


def warn_of_empty_folders(source: Path, images: Iterable[str]) -> None:
    """Each may be a class whose copying failed."""
    warn_left_out(empty_folders(source, images), f"of the folders in {source}, as they hold no images")


def warn_of_hidden_images(source: Path) -> None:
    """A leading dot may be part of a name: ".22 calibre"."""
    with open_files(source, everything=True) as files:
        hidden = sorted(name for name in files if is_image_name(name) and "/." in f"/{name}")
    warn_left_out(hidden, f"images in {source}, as a dot before a name hides it. To use them, rename it")


def decode_images(
    source: Path, files: Files, names: Sequence[str], *, size: int, channels: int
) -> Iterator[np.ndarray]:
    """Each image in turn, without the cache. All that cannot be used are named in one error at the end."""

    def decode(name: str) -> np.ndarray | str:
        if name not in files:
            return f"{name}: there is no such file."
        try:
            return decode_image(files[name](), size, channels)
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
    advice = "Remove each one, or save it again as a PNG or JPEG."
    refuse_all(faults, f"of the {len(names):,} images in {source} cannot be used", advice)
