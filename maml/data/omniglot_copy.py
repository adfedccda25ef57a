"""Find a copy of Omniglot on disk, or download one."""

import os
from dataclasses import dataclass
from pathlib import Path

from maml.data.download import download
from maml.data.roots import data_root, writable_root
from maml.errors import UserError


@dataclass(frozen=True)
class Part:
    """One of the two published archives."""

    name: str
    characters: int
    md5: str


URL = "https://raw.githubusercontent.com/brendenlake/omniglot/master/python"
PARTS = (
    Part("images_background", 964, "68d2efa1b9178cc56df9314c21c6e718"),
    Part("images_evaluation", 659, "6b91aef0f799c5bb55b94e3f2daec811"),
)

_TORCHVISION_FOLDER = "omniglot-py"
# "python" is where a clone of the authors' repository has the archives.
_FOLDERS = (
    "",
    _TORCHVISION_FOLDER,
    "omniglot",
    "Omniglot",
    "omniglot/omniglot-py",
    "python",
    "omniglot/python",
)


def obtain(root: str | Path | None) -> dict[Part, Path]:
    """The zip archive or folder of each part. A part that `root` lacks is downloaded."""
    folder = data_root(root)
    if folder.name.removesuffix(".zip") in {part.name for part in PARTS}:
        folder = folder.parent
    if os.path.isfile(folder):
        raise UserError(
            f"data.root must be a folder that holds images_background and images_evaluation, zipped or "
            f"unpacked, but {folder} is a file."
        )
    return {part: _find(part, folder) or _download(part, folder) for part in PARTS}


def _find(part: Part, root: Path) -> Path | None:
    for folder in _FOLDERS:
        # The archive comes first: it is quicker to read, and the unpacking beside it may have been cut short.
        for candidate in (root / folder / f"{part.name}.zip", root / folder / part.name):
            if os.path.exists(candidate):
                return candidate
    return None


def _download(part: Part, root: Path) -> Path:
    destination = writable_root(root, _TORCHVISION_FOLDER, part.name)
    if earlier := _find(part, destination):
        return earlier
    path = destination / _TORCHVISION_FOLDER / f"{part.name}.zip"
    try:
        download(f"{URL}/{path.name}", path, md5=part.md5)
    except UserError as error:
        raise UserError(
            f"Omniglot's {part.name} is not in {root}.\n{error}\n"
            f"Try again, or fetch images_background.zip and images_evaluation.zip elsewhere and put them, "
            f"zipped or unpacked, in {root} (or set data.root or MAML_DATA to their folder).\n"
            "task=glyphs needs no download, nor does task=gan_toy."
        ) from error
    return path
