"""Omniglot (Lake et al., 2015): finding a copy, and preparing it as MAML's code does."""

import dataclasses
import io
import logging
import os
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from tqdm import tqdm

from maml.data.io.cache import cached, digest
from maml.data.io.download import data_root, find_copy, obtain, reading_copy
from maml.data.io.files import Files, Reader, fingerprint, open_files
from maml.data.io.images import DECODER_VERSION, MAX_BYTES, check_image_shape, to_pixels
from maml.data.sampling.alphabets import within_alphabets
from maml.data.sampling.classes import check_episode_fits, split_classes
from maml.data.sampling.episodes import TaskSet
from maml.data.sampling.samples import SampleSet, from_images, held_out_count, split_by_name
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

# "python" is where a clone of the authors' repository has the archives.
_FOLDERS = ("", "omniglot-py", "omniglot", "Omniglot", "omniglot/omniglot-py", "python", "omniglot/python")

SPLITS = {"train": 1100, "validation": 100, "test": 423}
ALPHABET_SPLITS = {
    "alphabets": {"train": 1028, "validation": 172, "test": 423},
    "lake": {"train": 792, "validation": 172, "test": 659},
}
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
    if split not in _REMARKS:
        raise UserError(f"split cannot be {split!r}. The choices are: {', '.join(_REMARKS)}.")
    counts = ALPHABET_SPLITS.get(split, SPLITS)
    classes = {f"the {name} split of Omniglot": count for name, count in counts.items()}
    check_episode_fits(ways, shots, queries, classes, DRAWINGS)
    names, images = _load_characters(root, SIZE)
    tasks = split_classes(
        "omniglot",
        torch.from_numpy(images),
        split_characters(names) if split == "characters" else split_alphabets(names, counts),
        ways=ways,
        shots=shots,
        queries=queries,
        rotate=rotate,
        synthetic=False,
        names=names,
    )
    tasks = dataclasses.replace(tasks, remark=_REMARKS[split])
    return within_alphabets(tasks) if within_alphabet else tasks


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
    return from_images(
        "omniglot", images.reshape(-1, 1, size, size), labels[characters], alphabets.tolist(), rows
    )


def split_characters(names: Sequence[str]) -> dict[str, torch.Tensor]:
    """The indices of each split's characters, given their "alphabet/character" names.

    Ordering by a hash of the name is a shuffle that no seed, library version or directory order changes.
    """
    order = sorted(range(len(names)), key=lambda index: digest([names[index]]))
    return dict(zip(SPLITS, torch.tensor(order, device="cpu").split(list(SPLITS.values())), strict=True))


def split_alphabets(names: Sequence[str], counts: Mapping[str, int]) -> dict[str, torch.Tensor]:
    """Like `split_characters`, for names in published order: background, then evaluation, each sorted.

    Both published test sets are the last characters in that order.
    """
    rest, test = torch.arange(len(names), device="cpu").tensor_split([len(names) - counts["test"]])
    held_out = torch.tensor([names[row].split("/")[0] in VALIDATION_ALPHABETS for row in rest], device="cpu")
    if (found := int(held_out.sum())) != counts["validation"]:
        raise UserError(
            f"This split validates on the {counts['validation']} characters of "
            f"{', '.join(VALIDATION_ALPHABETS)}, and the copy of Omniglot has {found} under those names. "
            "Give its folders their published names, or use the split by characters."
        )
    return {"train": rest[~held_out], "validation": rest[held_out], "test": test}


def _load_characters(root: str | Path | None, size: int) -> tuple[list[str], np.ndarray]:
    folder = data_root(root)
    if folder.name.removesuffix(".zip") in {part.name for part in PARTS}:
        folder = folder.parent
    if os.path.isfile(folder):
        raise UserError(
            f"data.root must be a folder that holds images_background and images_evaluation, zipped or "
            f"unpacked, but {folder} is a file."
        )
    parts = [_load(part, folder, size) for part in PARTS]
    names = [name for part in parts for name in part["name"].tolist()]
    if repeated := sorted(name for name, count in Counter(names).items() if count > 1):
        raise UserError(
            f"Omniglot's images_background and images_evaluation both hold {repeated[0]}, so it could land "
            "in two splits. Replace the copy with the published files."
        )
    return names, np.concatenate([part["images"] for part in parts])


def _load(part: Part, root: Path, size: int) -> np.ndarray:
    """A record for each character, with its name and its images."""
    # The archive comes first: it is quicker to read, and the unpacking beside it may have been cut short.
    find = partial(find_copy, folders=_FOLDERS, layouts=[[f"{part.name}.zip"], [part.name]])
    (source,) = obtain("Omniglot", root, find, URL, {f"{part.name}.zip": part.md5}, "omniglot-py")
    name = f"omniglot-{part.name}-{digest([str(source.resolve())])[:16]}-{size}"
    return cached(name, f"{DECODER_VERSION} {fingerprint(source)}", lambda: [_decode(part, source, size)])


def _decode(part: Part, source: Path, size: int) -> np.ndarray:
    with reading_copy("Omniglot", source), open_files(source) as files:
        characters = _list_characters(part, files)
        log.info("Decoding %s; later runs will use the cache.", source)
        images = [
            [_decode_drawing(name, files[name], size) for name in drawings]
            for drawings in tqdm(characters.values(), f"Decoding {part.name}", leave=False, disable=None)
        ]
    fields = [("name", f"U{max(map(len, characters))}"), ("images", "u1", (DRAWINGS, 1, size, size))]
    return np.array(list(zip(characters, images, strict=True)), fields)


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
    except Exception as error:  # Pillow, zipfile and zlib each report damage in several ways of their own.
        raise UserError(f"{name} cannot be used as a PNG image: {str(error).rstrip('.')}.") from error
