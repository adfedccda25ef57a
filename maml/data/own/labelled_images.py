"""Few-shot tasks from a folder or zip archive of labelled images, in any layout that is recognised."""

import logging
import os
from collections import defaultdict
from pathlib import Path

import numpy as np

from maml.data.io.files import open_files, warn_left_out
from maml.data.io.image_files import ListedImages
from maml.data.io.images import ImageFormat, is_image_name
from maml.data.io.marks import mark
from maml.data.own.image_pickles import find_pickles, list_pickles
from maml.data.own.layouts import label_files
from maml.data.sampling.class_splits import EpisodePlan, Splits
from maml.data.sampling.episodes import TaskSet
from maml.data.sampling.samples import SPLITS
from maml.errors import UserError, some_of

log = logging.getLogger(__name__)


def load_folder(
    root: str | Path | None,
    *,
    ways: int,
    shots: int,
    queries: int,
    size: int = 32,
    channels: int = 3,
    rotate: bool = False,
    split_ways: int | None = None,
    min_examples: int = 0,
    resplit: bool = False,
) -> TaskSet:
    """Make few-shot tasks from your own images: in class folders, labelled by CSV files, or pickled.

    The images are decoded once into the user's cache folder and memory-mapped from there.

    Classes are dealt out to splits in the order of their names' hashes. Labels that differ only in
    invisible characters or in the encoding of an accent count as one.

    Args:
        root: A folder or a zip archive. The layout is recognised, and splits that it lacks are made.
        ways: The number of classes in a task.
        shots, queries: The numbers of support examples and of query examples for each class.
        size: Images are cropped to their central square and resized to this many pixels a side.
        channels: 1 for grey, or 3 for colour.
        rotate: Turn each class of each task by a random multiple of 90 degrees.
        split_ways: The fewest classes in a split that is made. The default is `ways`. To test a model at
            other ways, give the value that it was trained with, so that the splits stay as they were.
        min_examples: Leave out classes with fewer examples, with a warning.
        resplit: Pool the splits that come with the data, and divide the classes anew.

    Returns:
        A `TaskSet` whose splits have different classes.

    Example:
        >>> import pathlib, tempfile, torch
        >>> from PIL import Image
        >>> from maml.data import load_folder
        >>> with tempfile.TemporaryDirectory() as root:
        ...     for shade in range(12):  # 6 classes of 2 images
        ...         folder = pathlib.Path(root, f"class{shade // 2}")
        ...         folder.mkdir(exist_ok=True)
        ...         Image.new("L", (20, 20), shade).save(folder / f"{shade}.png")
        ...     tasks = load_folder(root, ways=2, shots=1, queries=1, size=16)
        >>> tasks.train.sample(4, torch.Generator().manual_seed(0)).support[0].shape
        torch.Size([4, 2, 3, 16, 16])
    """
    plan = EpisodePlan(
        ways=ways,
        shots=shots,
        queries=queries,
        rotate=rotate,
        split_ways=split_ways,
        min_examples=min_examples,
        resplit=resplit,
    )
    image_format = ImageFormat(size, channels)
    if not root:
        raise UserError("Set data.root to your folder of labelled images, or to a zip archive of one.")
    images = list_labelled(Path(root).expanduser().absolute(), partial=False)
    splits = plan.divide(images.splits, str(images.source))
    pixels = read_splits(images, splits, image_format)
    return plan.tasks(images.source.resolve().name, pixels, splits, images.marks, image_format=image_format)


def read_splits(listed: ListedImages, splits: Splits[int], image_format: ImageFormat) -> np.ndarray:
    """The decoded images. Those that are the same in several splits are named in a warning."""
    images = listed.read(image_format)
    sums = listed.cached(f"sums-{images[0].size}", lambda: [np.array(list(map(mark, images)))]).tolist()
    copies: dict[str, dict[str, int]] = defaultdict(dict)
    for split in SPLITS:
        if split != "validation" or splits[split] is not splits["train"]:
            for row in (row for rows in splits[split].values() for row in rows):
                copies[sums[row]].setdefault(split, row)
    if shared := sorted(
        " = ".join(f"{listed.names[row]} ({split})" for split, row in rows.items())
        for rows in copies.values()
        if len(rows) > 1
    ):
        log.warning(
            "Images in %s that are the same in more than one split, %d in all, are used as they are:\n%s",
            *(listed.source, len(shared), some_of(shared)),
        )
    return images


def list_labelled(source: Path, *, partial: bool) -> ListedImages:
    """With `partial`, tables and lists may name images and classes that are not there."""
    if os.path.isfile(source) and source.suffix.lower() in (".csv", ".tsv", ".txt", ".pkl", ".pickle"):
        raise UserError(f"{source} is one file of a data set. Set data.root to the folder that holds it all.")
    with open_files(source) as files:
        names, count = sorted(files), sum(map(is_image_name, files))
        # A picture that lies beside a full set of pickles does not make them a folder of images.
        pickles = find_pickles(source, names) if count < 8 else {}
        if count and not pickles:
            return label_files(source, files, partial=partial)
    if pickles:
        warn_left_out(sorted({*names} - {*pickles.values()}), f"files beside the pickles in {source}")
        return list_pickles(source, pickles)
    archives = [name for name in names if name.lower().endswith(".zip")]
    if source.is_dir() and len(archives) == 1:
        warn_left_out(sorted({*names} - {*archives}), f"files beside {archives[0]}")
        return list_labelled(source / archives[0], partial=partial)
    holds = f" Its files are:\n{some_of(names)}" if names else ""
    raise UserError(
        f"{source} holds no images (.png, .jpg and the like), and no pickles named for their splits.{holds}\n"
        "Set data.root to the folder or the zip archive of one data set. Unpack other kinds of archive first."
    )
