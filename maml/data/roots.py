"""Where a named data set is looked for, and where it is downloaded to."""

import logging
import os
from pathlib import Path

from maml.data.cache import cache_folder

log = logging.getLogger(__name__)


def data_root(root: str | Path | None) -> Path:
    return Path(root or os.environ.get("MAML_DATA") or cache_folder()).expanduser().absolute()


def writable_root(root: Path, folder: str, missing: str) -> Path:
    """`root` if `folder` can be written in it, else the cache folder."""
    inner = root / folder
    nearest = next(candidate for candidate in (inner, *inner.parents) if os.path.isdir(candidate))
    if os.access(nearest, os.W_OK) or root == cache_folder():
        return root
    log.warning("%s has no %s and is read-only, so %s is used instead.", root, missing, cache_folder())
    return cache_folder()
