"""Omniglot (Lake et al., 2015): finding a copy, and preparing it as MAML's code does."""

import io
import logging
from collections import defaultdict
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from tqdm import tqdm

from maml.data.io.cache import cached, digest
from maml.data.io.download import data_root, find_copy, obtain, reading_copy
from maml.data.io.files import Files, Reader, fingerprint, open_files
from maml.data.io.images import DECODER_VERSION, ImageFormat, check_image_shape, to_pixels
from maml.data.sampling.class_splits import EpisodePlan, shuffled
from maml.data.sampling.classes import check_episode_fits
from maml.data.sampling.episodes import TaskSet
from maml.data.sampling.samples import SPLITS, SampleSet, from_images, held_out_count, split_by_name
from maml.errors import UserError
from maml.validation import check_choice

URL = "https://raw.githubusercontent.com/brendenlake/omniglot/master/python"
# The two published archives, with their numbers of characters and their MD5 sums.
PARTS = {
    "images_background": (964, "68d2efa1b9178cc56df9314c21c6e718"),
    "images_evaluation": (659, "6b91aef0f799c5bb55b94e3f2daec811"),
}

# "python" is where a clone of the authors' repository has the archives.
_FOLDERS = ("", "omniglot-py", "omniglot", "Omniglot", "omniglot/omniglot-py", "python", "omniglot/python")

# For each value of `split`, the numbers of validation characters and of test characters. The rest train.
HELD_OUT = {"characters": (100, 423), "alphabets": (172, 423), "lake": (172, 659)}
VALIDATION_ALPHABETS = ("Armenian", "Bengali", "Early_Aramaic", "Hebrew", "Mkhedruli_(Georgian)")
DRAWINGS = 20
SIZE = 28

_REMARKS = {"characters": "", "alphabets": "alphabet split", "lake": "Lake split"}
_PUBLISHED_SIZE = (105, 105)

log = logging.getLogger(__name__)


def load_omniglot(
    root: str | Path | None = None,
    *,
    ways: int,
    shots: int,
    queries: int,
    rotate: bool = True,
    split: str = "characters",
    within_alphabet: bool = False,
) -> TaskSet:
    """Make few-shot tasks from the 1,623 handwritten characters of Omniglot (Lake et al., 2015).

    A copy is images_background and images_evaluation, each as a zip archive or a folder. They are looked for
    in `root` and then in its subfolders omniglot-py, omniglot, Omniglot, omniglot/omniglot-py, python and
    omniglot/python. An archive comes before a folder beside it. A missing part is downloaded from the
    authors' repository into omniglot-py, or into the cache folder if `root` is read-only.

    A copy is checked by its contents, so a repacked archive works. Its parts must have 964 and 659
    characters, in folders named alphabet/character, each with 20 readable PNG drawings of 105x105 pixels.
    Other files are ignored. A copy is never changed or replaced.

    Characters are split before they are turned, and a rotation is not counted as a class of its own, as it
    is for prototypical networks. At 20 ways, `within_alphabet` leaves out only four training alphabets.

    Args:
        root: The folder. By default it is $MAML_DATA, or else the user's cache folder.
        ways: The number of classes in a task.
        shots, queries: The numbers of support examples and of query examples for each class.
        rotate: Turn each class of each task by a random multiple of 90 degrees, in every split.
        split: "characters" orders them by the SHA-256 of alphabet/character, and takes 1,100 for training,
            100 for validation and 423 for the test. "alphabets" is the split known as Vinyals'
            (1,028 / 172 / 423). "lake" tests on the 20 evaluation alphabets (792 / 172 / 659), and validates
            on the same five alphabets as "alphabets".
        within_alphabet: Draw each task from one alphabet, with one drawer for each shot and another for each
            query, as Lake does. Every alphabet with at least `ways` characters is equally likely. Only
            training tasks are then rotated, each as a whole.

    Returns:
        A `TaskSet` of grey 28x28 images in which ink is 1.
    """
    check_choice("split", split, HELD_OUT)
    plan = EpisodePlan(ways=ways, shots=shots, queries=queries, rotate=rotate)
    check_episode_fits(plan, "validation split of Omniglot", HELD_OUT[split][0], DRAWINGS)
    names, images = _load_characters(root, SIZE)
    rows = {name: range(number * DRAWINGS, (number + 1) * DRAWINGS) for number, name in enumerate(names)}
    splits = {key: {name: rows[name] for name in part} for key, part in _divide(names, split).items()}
    remark = ", ".join(filter(None, [_REMARKS[split], "within one alphabet" * within_alphabet]))
    ink = ImageFormat(SIZE, 1, invert=True)
    tasks = plan.tasks("omniglot", torch.from_numpy(images), splits, image_format=ink, remark=remark)
    if not within_alphabet:
        return tasks
    # Only training tasks stay rotated, since Lake's test is upright.
    samplers = {
        key: replace(getattr(tasks, key), within_alphabet=True, rotate=rotate and key == "train")
        for key in SPLITS
    }
    return replace(tasks, **samplers)


def load_omniglot_images(root: str | Path | None = None, *, size: int = SIZE) -> SampleSet:
    """Load all 32,460 drawings of Omniglot (Lake et al., 2015) as samples for a GAN.

    Args:
        root: The folder that has a copy or gets the download, as for `load_omniglot`.
        size: The pixels on each side of an image.

    Returns:
        A `SampleSet` in which ink is 1 and the 50 alphabets are the classes. Of each character's 20
        drawings, 16 are for training, 2 for validation and 2 for the test.
    """
    check_image_shape(size, 1)
    names, images = _load_characters(root, size)
    alphabets, labels = np.unique([name.split("/")[0] for name in names], return_inverse=True)
    drawings = [f"{name}/{drawing}" for name in names for drawing in range(DRAWINGS)]
    characters = np.arange(len(names)).repeat(DRAWINGS)
    rows = split_by_name(drawings, characters, held_out_count(len(drawings), "Omniglot"))
    return from_images("omniglot", images, labels[characters], alphabets.tolist(), rows)


def _divide(names: list[str], split: str) -> dict[str, list[str]]:
    """Each split's characters, given all in published order: background, then evaluation, each sorted.

    Both published test sets are the last characters in that order.
    """
    validation, test = HELD_OUT[split]
    order = shuffled(names) if split == "characters" else names
    rest = order[:-test]
    if split == "characters":
        return {"train": rest[:-validation], "validation": rest[-validation:], "test": order[-test:]}
    held_out = [name for name in rest if name.split("/")[0] in VALIDATION_ALPHABETS]
    if len(held_out) != validation:
        raise UserError(
            f"This split validates on the {validation} characters of {', '.join(VALIDATION_ALPHABETS)}, "
            f"and the copy of Omniglot has {len(held_out)} under those names. "
            "Give its folders their published names, or use the split by characters."
        )
    return {"train": [n for n in rest if n not in held_out], "validation": held_out, "test": order[-test:]}


def _load_characters(root: str | Path | None, size: int) -> tuple[list[str], np.ndarray]:
    folder = data_root(root)
    if folder.name.removesuffix(".zip") in PARTS:
        folder = folder.parent
    parts = [_load(part, folder, size) for part in PARTS]
    background, evaluation = (part["name"].tolist() for part in parts)
    if repeated := sorted({*background} & {*evaluation}):
        raise UserError(
            f"Omniglot's images_background and images_evaluation both hold {repeated[0]}, so it could land "
            "in two splits. Replace the copy with the published files."
        )
    images = np.concatenate([part["images"] for part in parts])
    return background + evaluation, images.reshape(-1, 1, size, size)


def _load(part: str, root: Path, size: int) -> np.ndarray:
    """A record for each character, with its name and its images."""
    # The archive comes first: it is quicker to read, and the unpacking beside it may have been cut short.
    find = partial(find_copy, folders=_FOLDERS, layouts=[[f"{part}.zip"], [part]])
    (source,) = obtain("Omniglot", root, find, URL, {f"{part}.zip": PARTS[part][1]}, "omniglot-py")
    name = f"omniglot-{part}-{digest([str(source.resolve())])[:16]}-{size}"
    return cached(name, f"{DECODER_VERSION} {fingerprint(source)}", lambda: [_decode(part, source, size)])


def _decode(part: str, source: Path, size: int) -> np.ndarray:
    with reading_copy("Omniglot", source), open_files(source) as files:
        characters = _list_characters(part, files)
        log.info("Decoding %s; later runs will use the cache.", source)
        images = [
            [_decode_drawing(name, files[name], size) for name in drawings]
            for drawings in tqdm(characters.values(), f"Decoding {part}", leave=False, disable=None)
        ]
    fields = [("name", f"U{max(map(len, characters))}"), ("images", "u1", (DRAWINGS, 1, size, size))]
    return np.array(list(zip(characters, images, strict=True)), fields)


def _list_characters(part: str, files: Files) -> dict[str, list[str]]:
    characters = defaultdict(list)
    for name in sorted(files):
        # Counting from the end allows for archives that were packed or unpacked with a folder more or less.
        folders = name.split("/")[-3:-1]
        if name.lower().endswith(".png") and len(folders) == 2:
            characters["/".join(folders)].append(name)
    if wrong := [character for character, drawings in characters.items() if len(drawings) != DRAWINGS]:
        others = f" (and {len(wrong) - 1} more characters have a wrong count)" if len(wrong) > 1 else ""
        raise UserError(f"{wrong[0]} has {len(characters[wrong[0]])} drawings, not {DRAWINGS}{others}.")
    if len(characters) != (count := PARTS[part][0]):
        raise UserError(f"It has {len(characters)} characters (<alphabet>/<character>/*.png), not {count}.")
    return characters


def _decode_drawing(name: str, read: Reader, size: int) -> np.ndarray:
    try:
        image: Image.Image = Image.open(io.BytesIO(read()), formats=["PNG"])
        if image.size != _PUBLISHED_SIZE:
            raise ValueError(f"it is {image.width}x{image.height} pixels, not 105x105")
        return 255 - to_pixels(image, size, 1)
    except Exception as error:  # Pillow, zipfile and zlib each report damage in several ways of their own.
        raise UserError(f"{name} cannot be used as a PNG image: {str(error).rstrip('.')}.") from error
