"""Omniglot (Lake, Salakhutdinov and Tenenbaum, 2015), prepared as in the MAML paper's code."""

import io
import logging
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from tqdm import tqdm

from maml.data.cache import Arrays, cached, digest
from maml.data.classes import check_episode_fits, split_classes
from maml.data.episodes import TaskSet
from maml.data.files import Files, Reader, fingerprint, open_files
from maml.data.images import MAX_BYTES, check_image_shape, to_pixels
from maml.data.omniglot_copy import Part, obtain
from maml.data.samples import SampleSet, from_images, held_out_count, split_by_name
from maml.errors import UserError

SPLITS = {"train": 1100, "validation": 100, "test": 423}
DRAWINGS = 20
SIZE = 28

_PUBLISHED_SIZE = (105, 105)
# Raise this whenever decoding changes, so that older caches are rebuilt.
_DECODER_VERSION = 1

log = logging.getLogger(__name__)


def load_omniglot(
    root: str | Path | None = None, *, ways: int, shots: int, queries: int, rotate: bool = True
) -> TaskSet:
    """Tasks from 1,100 training, 100 validation and 423 test characters, at 28x28 with ink = 1.

    Args:
        root: A folder with a copy, or to download one to. By default $MAML_DATA, else the user's cache
            folder.
        rotate: Turn each class of each task by a random multiple of 90 degrees.
    """
    classes = {f"the {split} split of Omniglot": count for split, count in SPLITS.items()}
    check_episode_fits(ways, shots, queries, classes, DRAWINGS)
    names, images = _load_characters(root, SIZE)
    return split_classes(
        "omniglot",
        torch.from_numpy(images),
        split_characters(names),
        ways=ways,
        shots=shots,
        queries=queries,
        rotate=rotate,
        synthetic=False,
    )


def load_omniglot_images(root: str | Path | None = None, *, size: int = SIZE) -> SampleSet:
    """All 32,460 drawings as samples for a GAN, with ink = 1 and the 50 alphabets as classes.

    Of each character's 20 drawings, 16 are for training, 2 for validation and 2 for testing.
    """
    check_image_shape(size, 1)
    names, images = _load_characters(root, size)
    alphabets, labels = np.unique([name.split("/")[0] for name in names], return_inverse=True)
    drawings = [f"{name}/{drawing}" for name in names for drawing in range(DRAWINGS)]
    characters = np.arange(len(names)).repeat(DRAWINGS)
    rows = split_by_name(drawings, characters, held_out_count(len(drawings), "Omniglot"))
    return from_images(
        "omniglot", images.reshape(-1, 1, size, size), labels[characters], alphabets.tolist(), rows
    )


def split_characters(names: Sequence[str]) -> dict[str, torch.Tensor]:
    """The indices of each split's characters, given their "alphabet/character" names.

    Ordering by a hash of the name is a shuffle that no seed, library version or directory order changes.
    """
    order = sorted(range(len(names)), key=lambda index: digest([names[index]]))
    return dict(zip(SPLITS, torch.tensor(order, device="cpu").split(list(SPLITS.values())), strict=True))


def _load_characters(root: str | Path | None, size: int) -> tuple[list[str], np.ndarray]:
    parts = [_load(part, source, size) for part, source in obtain(root).items()]
    names = [str(name) for part in parts for name in part["names"]]
    if repeated := sorted(name for name, count in Counter(names).items() if count > 1):
        raise UserError(
            f"Omniglot's images_background and images_evaluation both hold {repeated[0]}, so it could land "
            "in two splits. Replace the copy with the published files."
        )
    return names, np.concatenate([part["images"] for part in parts])


def _load(part: Part, source: Path, size: int) -> Arrays:
    name = f"omniglot-{part.name}-{digest([str(source.resolve())])[:16]}-{size}"
    try:
        return cached(name, f"{_DECODER_VERSION} {fingerprint(source)}", lambda: _decode(part, source, size))
    except UserError as error:
        raise UserError(
            f"The copy of Omniglot at {source} is incomplete or damaged.\n{error}\n"
            "Replace it with the published files, or remove it and it will be downloaded. "
            "task=glyphs needs no data."
        ) from error


def _decode(part: Part, source: Path, size: int) -> Arrays:
    with open_files(source) as files:
        characters = _list_characters(part, files)
        log.info("Decoding %s; later runs will use the cache.", source)
        images = [
            [_decode_drawing(name, files[name], size) for name in drawings]
            for drawings in tqdm(characters.values(), f"Decoding {part.name}", leave=False, disable=None)
        ]
    return {"names": np.array(list(characters)), "images": np.array(images)}


def _list_characters(part: Part, files: Files) -> dict[str, list[str]]:
    characters = defaultdict(list)
    for name in sorted(files):
        # Counting from the end allows for archives that were packed or unpacked with a folder more or less.
        folders = name.split("/")[-3:-1]
        if name.lower().endswith(".png") and len(folders) == 2:
            characters["/".join(folders)].append(name)
    if wrong := [character for character, drawings in characters.items() if len(drawings) != DRAWINGS]:
        others = f" (and {len(wrong) - 1} more characters have a wrong count)" if len(wrong) > 1 else ""
        raise UserError(f"{wrong[0]} has {len(characters[wrong[0]])} drawings, not {DRAWINGS}{others}.")
    if len(characters) != part.characters:
        raise UserError(
            f"It has {len(characters)} characters (<alphabet>/<character>/*.png), not {part.characters}."
        )
    return characters


def _decode_drawing(name: str, read: Reader, size: int) -> np.ndarray:
    try:
        image: Image.Image = Image.open(io.BytesIO(read(MAX_BYTES)), formats=["PNG"])
        if image.size != _PUBLISHED_SIZE:
            raise ValueError(f"it is {image.width}x{image.height} pixels, not 105x105")
        return 255 - to_pixels(image, size, 1)
    except Image.UnidentifiedImageError as error:
        raise UserError(f"{name} is not a PNG image.") from error
    except Exception as error:  # Pillow, zipfile and zlib each report damage in several ways of their own.
        raise UserError(f"{name} cannot be used: {str(error).rstrip('.')}.") from error
