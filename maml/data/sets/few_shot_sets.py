"""CIFAR-FS (Bertinetto et al., 2019) and mini-ImageNet (as split by Ravi and Larochelle, 2017)."""

import logging
import os
import re
from dataclasses import dataclass
from pathlib import Path

from maml.data.io.download import data_root
from maml.data.io.image_files import ListedImages
from maml.data.io.images import ImageFormat
from maml.data.own.image_pickles import find_pickles, list_pickles
from maml.data.own.labelled_images import list_labelled, read_splits
from maml.data.sampling.class_splits import EpisodePlan, Splits, grouped, pooled, shared_classes
from maml.data.sampling.episodes import TaskSet
from maml.errors import UserError

CLASSES = {"train": 64, "validation": 16, "test": 20}
IMAGES = 60_000

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class FewShotSet:
    """`spellings` start the names of its copies, in letters and digits only. Unlisted classes train."""

    name: str
    size: int
    spellings: tuple[str, ...]
    validation: str
    test: str

    def split_of(self, name: str) -> str:
        if name in self.test.split():
            return "test"
        return "validation" if name in self.validation.split() else "train"

    def knows(self, splits: Splits[int]) -> bool:
        """Whether the classes go by their published names, and not by numbers, say."""
        return {"validation", "test"} <= set(map(self.split_of, pooled(splits)))

    def spelling_of(self, path: Path) -> int | None:
        name = re.sub(r"[\W_]", "", path.name.lower())
        return next((place for place, start in enumerate(self.spellings) if name.startswith(start)), None)


CIFAR_FS = FewShotSet(
    "cifar_fs",
    32,
    ("cifarfs", "cifar100"),
    validation="""beaver beetle butterfly camel cattle crab crocodile flatfish lamp maple_tree motorcycle
        otter sea shark television tractor""",
    test="""baby bed bicycle chimpanzee fox leopard man pickup_truck plain poppy rocket rose snail
        sweet_pepper table telephone wardrobe whale woman worm""",
)
MINI_IMAGENET = FewShotSet(
    "mini_imagenet",
    84,
    ("miniimagenet",),
    validation="""n01855672 n02091244 n02114548 n02138441 n02174001 n02950826 n02971356 n02981792 n03075370
        n03417042 n03535780 n03584254 n03770439 n03773504 n03980874 n09256479""",
    test="""n01930112 n01981276 n02099601 n02110063 n02110341 n02116738 n02129165 n02219486 n02443484
        n02871525 n03127925 n03146219 n03272010 n03544143 n03775546 n04146614 n04149813 n04418357 n04522168
        n07613480""",
)


def load_cifar_fs(
    root: str | Path | None = None, *, ways: int, shots: int, queries: int, size: int = CIFAR_FS.size
) -> TaskSet:
    """Make few-shot tasks from your copy of CIFAR-FS (Bertinetto et al., 2019), a split of CIFAR-100.

    Nothing is downloaded. A copy's own splits are used. Without them, classes that have their published
    names get the published split. CIFAR-100's train and test folders are pooled first.

    Args:
        root: A copy in any layout that `load_folder` reads, or a folder that holds one, directly or one
            level down, under a name that starts like cifar-fs or cifar100, in any case and punctuation.
            By default it is $MAML_DATA, or else the user's cache folder.
        ways: The number of classes in a task.
        shots, queries: The numbers of support examples and of query examples for each class.
        size: The pixels on each side of an image.

    Returns:
        A `TaskSet` of colour images, with 64 training, 16 validation and 20 test classes. Its `label` says
        how the copy departs from the published counts, split and size. The pixels are not compared.
    """
    return _load(CIFAR_FS, root, EpisodePlan(ways=ways, shots=shots, queries=queries), size)


def load_mini_imagenet(
    root: str | Path | None = None, *, ways: int, shots: int, queries: int, size: int = MINI_IMAGENET.size
) -> TaskSet:
    """Make few-shot tasks from your copy of mini-ImageNet, as split by Ravi and Larochelle (2017).

    Nothing is downloaded. A copy's own splits are used. Without them, classes that have their published
    names get the published split.

    Args:
        root: A copy in any layout that `load_folder` reads, or a folder that holds one, directly or one
            level down, under a name that starts like mini-imagenet, in any case and punctuation.
            By default it is $MAML_DATA, or else the user's cache folder.
        ways: The number of classes in a task.
        shots, queries: The numbers of support examples and of query examples for each class.
        size: The pixels on each side of an image.

    Returns:
        A `TaskSet` of colour images, with 64 training, 16 validation and 20 test classes. Its `label` says
        how the copy departs from the published counts, split and size. The pixels are not compared.
    """
    return _load(MINI_IMAGENET, root, EpisodePlan(ways=ways, shots=shots, queries=queries), size)


def _load(known: FewShotSet, root: str | Path | None, plan: EpisodePlan, size: int) -> TaskSet:
    image_format = ImageFormat(size, 3)
    images = _find(known, data_root(root), chosen=bool(root))
    log.info("Reading %s from %s.", known.name, images.source)
    given, classes = images.splits, pooled(images.splits)
    other = _other(known)
    if other.knows(given) or len(classes) > sum(CLASSES.values()):
        task = other.name if other.knows(given) else "folder"
        raise UserError(
            f"The {len(classes):,} classes in {images.source} are not those of {known.name}. "
            f"Set data.root to a copy of {known.name}, or use task={task}."
        )
    # CIFAR-100's own train and test parts have every class in both, and CIFAR-FS pools them.
    if known.knows(given) and (len(given) == 1 or len(shared_classes(given)) == len(classes)):
        given = grouped((known.split_of(name), name, row) for name, rows in classes.items() for row in rows)
    if given.keys() != CLASSES.keys():
        raise UserError(
            f"{images.source} has neither the three splits of {known.name} nor its class names, so the "
            "published split is unknown. Add the missing files, or use task=folder, which makes a split."
        )
    splits = plan.divide(given, str(images.source), adjustable=False)
    remark = _departures(known, splits, size)
    if remark:
        log.warning("Results on %s (%s) are not comparable with published ones.", known.name, remark)
    pixels = read_splits(images, splits, image_format)
    return plan.tasks(known.name, pixels, splits, images.marks, image_format=image_format, remark=remark)


def _departures(known: FewShotSet, splits: Splits[int], size: int) -> str:
    count = sum(map(len, pooled(splits).values()))
    remarks = []
    if count != IMAGES:
        remarks.append(f"{count:,} of {IMAGES:,} images" if count < IMAGES else f"{count:,} images")
    counts = {split: len(splits[split]) for split in CLASSES}
    if counts != CLASSES:
        remarks.append(f"{' / '.join(map(str, counts.values()))} classes")
    if known.knows(splits) and any(known.split_of(name) != key for key in splits for name in splits[key]):
        remarks.append("not the published split")
    if size != known.size:
        remarks.append(f"{size}x{size}")
    return "; ".join(remarks)


def _find(known: FewShotSet, root: Path, chosen: bool) -> ListedImages:
    """A copy named for the set, in `root` or one folder further down, or else `root` itself."""
    children = _children(root)
    laid_out = any(path.name.lower() in ("train", "train.csv", "train.txt", "splits") for path in children)
    for folders in ([root], [] if laid_out else children):
        paths = [path for folder in folders for path in _children(folder)]
        paths = [path for path in paths if known.spelling_of(path) is not None]
        for folder in folders:
            # learn2learn leaves its pickles loose, among other data sets.
            if pickles := find_pickles(folder, [path.name for path in paths if path.parent == folder]):
                return list_pickles(folder, pickles)
        copies = [path for path in paths if os.path.isdir(path) or path.suffix.lower() == ".zip"]
        if copies and not (laid_out and known.spelling_of(root) is not None):
            # The plainest name first, then an archive, since the unpacking beside it may have been cut short.
            best = min(copies, key=lambda path: (known.spelling_of(path), len(path.stem), path.is_dir()))
            return list_labelled(best, partial=True)
    # Pickles number their classes, so only a name may show that they are the other set's.
    foreign = any(_other(known).spelling_of(path) is not None for path in (root, *children))
    if known.spelling_of(root) is not None or ((chosen or laid_out) and not foreign):
        return list_labelled(root, partial=True)
    raise UserError(
        f"{root} holds no folder, zip archive or pickles named like {known.name}, which is not downloaded. "
        "Put your copy there, or set data.root to it."
        + (f" For what is named like {_other(known).name}, use task={_other(known).name}." if foreign else "")
    )


def _other(known: FewShotSet) -> FewShotSet:
    return CIFAR_FS if known is MINI_IMAGENET else MINI_IMAGENET


def _children(folder: Path) -> list[Path]:
    try:
        return sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    except OSError:
        return []
