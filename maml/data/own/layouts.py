"""Tell from a set of files how its images are labelled and split."""

import logging
import posixpath
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from maml.data.io.files import Files, refuse_all, warn_left_out
from maml.data.io.image_files import ListedImages, list_files, warn_of_empty_folders, warn_of_hidden_images
from maml.data.io.images import is_image_name
from maml.data.io.text_files import path_parts, read_text
from maml.data.own.label_tables import Entry, ImageLabel, PathFinder, label_images, list_classes, read_entries
from maml.data.sampling.class_splits import UNSPLIT, grouped, split_in
from maml.errors import UserError

# In order of preference, where one folder has several kinds.
_TEXT_SUFFIXES = (".csv", ".tsv", ".txt")
_PUBLISHED_LISTS = ("bertinetto", "ravi-larochelle")
# What else the name of a split's folder may hold.
_BESIDE_SPLIT = ("", "meta", "set", "data", "images", "split", "classes")

# Each image, and what is left of its path.
Paths = dict[str, list[str]]

log = logging.getLogger(__name__)


def label_files(source: Path, files: Files, *, partial: bool) -> ListedImages:
    """The images by split and class. Whatever is not used is named in a warning.

    With `partial`, tables and lists may name images and classes that are not there.
    """
    images = sorted(filter(is_image_name, files))
    texts = sorted(name for name in files if name.lower().endswith(_TEXT_SUFFIXES))
    try:
        if split_files := _split_files(texts):
            used = list(split_files.values())
            entries = _by_split_files(files, split_files, _nearest(images, used[0]), partial)
        elif table := _single_table(files, texts, images):
            used = [table[0].table]
            entries = label_images(table, PathFinder(images), partial=partial)
        else:
            used, entries = [], _by_folders(images)
            warn_of_empty_folders(source, images)
    except UserError as error:
        raise UserError(f"In {source}:\n{error}") from error
    warn_of_hidden_images(source)
    row_of = {image: row for row, image in enumerate(sorted({image for *_, image in entries}))}
    reason = f"which {', '.join(used)} do not name" if used else "which are in no class folder"
    warn_left_out(sorted({*images} - row_of.keys()), f"of the {len(images)} images in {source}, {reason}")
    others = sorted(files.keys() - {*images, *used})
    warn_left_out(others, f"of the {len(files)} files in {source}, as neither images nor their labels")
    # By the file's own name first, so that every layout of the same images gives the same episodes.
    entries.sort(key=lambda entry: path_parts(entry[2])[::-1])
    rows = grouped((split, name, row_of[image]) for split, name, image in entries)
    return replace(list_files(source, list(row_of)), splits=rows)


def _split_files(texts: Iterable[str]) -> dict[str, str]:
    """Files such as train.csv and test.csv, by split: two or three in one folder, named alike."""
    sets: dict[tuple[str, str, str], dict[str, str]] = defaultdict(dict)
    for name in texts:
        stem, suffix = posixpath.splitext(posixpath.basename(name))
        if told := split_in(stem):
            found = sets[posixpath.dirname(name), told[1], suffix.lower()]
            if found.setdefault(told[0], name) != name:
                raise UserError(f"{found[told[0]]} and {name} both give the {told[0]} split. Remove one.")

    def rank(key: tuple[str, str, str]) -> tuple[int, ...]:
        folder, rest, suffix = key
        return posixpath.basename(folder) not in _PUBLISHED_LISTS, bool(rest), _TEXT_SUFFIXES.index(suffix)

    keys = sorted((key for key, found in sets.items() if len(found) > 1), key=rank)
    if len(keys) > 1 and rank(keys[0]) == rank(keys[1]):
        advice = "Set data.root to the folder of one data set, or move the other files away."
        refuse_all([", ".join(sets[key].values()) for key in keys], "sets of split files were found", advice)
    return sets[keys[0]] if keys else {}


def _nearest(images: list[str], name: str) -> list[str]:
    """The images in the closest folder around a file that has any, so that a second copy stays out."""
    while name := posixpath.dirname(name):
        if inside := [image for image in images if image.startswith(f"{name}/")]:
            return inside
    return images


def _by_split_files(
    files: Files, names: dict[str, str], images: list[str], partial: bool
) -> list[ImageLabel]:
    texts = {split: (name, read_text(files[name], name)) for split, name in names.items()}
    tables = {name: read_entries(name, text, split) for split, (name, text) in texts.items()}
    if not any(tables.values()):
        return list_classes(texts, images, partial=partial)
    if others := [name for name, entries in tables.items() if not entries]:
        raise UserError(f"{others[0]} names no images. It needs the columns filename and label.")
    entries = [entry for table in tables.values() for entry in table]
    return label_images(entries, PathFinder(images), partial=partial)


def _single_table(files: Files, texts: Sequence[str], images: list[str]) -> list[Entry] | None:
    """The one table that labels the images. Beside class folders, it must label most of them to count."""
    in_folders = len({posixpath.dirname(image) for image in images}) > 2
    names = [name for name in texts if not (in_folders and name.lower().endswith(".txt"))]
    finder = PathFinder(images if names else [])
    tables, faults = [], []
    for name in names:
        try:
            entries = read_entries(name, read_text(files[name], name))
        except UserError as error:
            faults.append(error)
            continue
        found = sum(bool(finder.find(entry.file, name)) for entry in entries if entry.label or entry.split)
        if found > (len(images) / 2 if in_folders else 0):
            tables.append(entries)
    if len(tables) > 1:
        advice = "Keep one, or name them train.csv, val.csv and test.csv."
        refuse_all([entries[0].table for entries in tables], "tables label the images", advice)
    if faults and not tables:
        if not in_folders:
            raise faults[0]
        log.warning("The folders give the classes, since %s", faults[0])
    return tables[0] if tables else None


def _by_folders(images: Sequence[str]) -> list[ImageLabel]:
    folders = _outermost({image: path_parts(image) for image in images})
    told = {name: found[0] for name in folders if (found := split_in(name)) and found[1] in _BESIDE_SPLIT}
    # CIFAR-100 has a class called train. A split's folder differs from it by holding class folders.
    nested = [name for name in told if any(len(path) > 1 for path in folders[name].values())]
    if len(nested) > 1 or (nested and len(told) == len(folders)):
        parts = [(told[name], _outermost(folders[name])) for name in nested]
    else:
        parts = [(UNSPLIT, folders)]
    entries = [
        (split, name, image) for split, classes in parts for name in classes for image in classes[name]
    ]
    if len({entry[:2] for entry in entries}) < 2:
        raise UserError(
            f"Nothing divides its {len(images):,} images into classes. Put them in one folder per class, or "
            "add a CSV file with the columns filename and label."
        )
    return entries


def _outermost(paths: Paths) -> dict[str, Paths]:
    """The outermost folders that tell images apart, and the paths within each."""
    folders: dict[str, Paths] = defaultdict(dict)
    for image, path in paths.items():
        if len(path) > 1:
            folders[path[0]][image] = path[1:]
    if len(folders) == 1:
        return _outermost(*folders.values()) or folders
    return folders
