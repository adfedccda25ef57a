"""Lists that name the class folders of each split, one a line."""

import difflib
import functools
import posixpath
from collections import defaultdict
from collections.abc import Mapping, Sequence

from maml.data.io.files import refuse_all, warn_left_out
from maml.data.io.tables import DELIMITERS, heading_key, split_rows
from maml.data.io.text_files import path_parts
from maml.data.own.label_tables import LABEL_HEADINGS, Labelled, PathFinder
from maml.data.sampling.class_splits import Splits, split_in
from maml.errors import UserError


def list_classes(
    lists: Mapping[str, tuple[str, str]], images: Sequence[str], *, partial: bool
) -> list[Labelled]:
    """The images of the listed classes, given each split's file name and text.

    With `partial`, a class without a folder is no error.
    """
    folders = _class_folders(images)
    finder = PathFinder(folders, optional_extension=False)
    listed: Splits[str] = {split: {} for split in lists}
    titles, missing = {}, []
    for split, (name, text) in lists.items():
        for number, line in enumerate(map(str.strip, text.split("\n")), 1):
            place = f"{name}, line {number}: {line}"
            cells = (
                cell for delimiter in DELIMITERS for _, row in split_rows(line, delimiter) for cell in row
            )
            found = next(filter(None, (finder.find(_less_splits(one)) for one in (line, *cells))), [])
            if len(found) > 1:
                raise UserError(f"{place} may be {found[0]} or {found[1]}. Give more of its path.")
            for folder in found:  # The line `train/cat` leaves out `test/cat`.
                named = set(filter(split_in, path_parts(line)[:-1]))
                part = [image for image in folders[folder] if named <= {*path_parts(image)[:-1]}]
                listed[split][folder] = part or folders[folder]
            if not found and heading_key(line) and not line.startswith("#"):
                if listed[split]:
                    missing.append(place)
                elif heading_key(line) not in LABEL_HEADINGS:
                    titles[place] = line
        if not listed[split]:
            raise UserError(f"{name} names no folder of images. Give one class folder's name on each line.")
    # Above the first class, a line is a title unless it looks like a slip for a folder that no list has.
    used = {folder for found in listed.values() for folder in found}
    unlisted = [posixpath.basename(folder) for folder in folders.keys() - used]
    slips = [place for place, line in titles.items() if difflib.get_close_matches(line, unlisted, 1, 0.75)]
    missing, what = slips + missing, "listed classes that cannot be found as folders of images"
    if not partial:
        refuse_all(missing, what, "Add the folders, or correct or remove the lines.")
    warn_left_out(missing, what)
    warn_left_out([place for place in titles if place not in slips], "lines that are taken for titles")
    # A class's name leaves out the folders that all classes share.
    shared = posixpath.commonpath(list(map(posixpath.dirname, used))) + "/"
    parts = (
        (split, one.removeprefix(shared), part) for split in listed for one, part in listed[split].items()
    )
    return [(split, name, image) for split, name, part in parts for image in part]


def _class_folders(images: Sequence[str]) -> dict[str, list[str]]:
    """The images under each folder. A class may have a part in each split's folder, as CIFAR-100's have."""
    paths = {image: path_parts(image)[:-1] for image in images}
    # CIFAR-100 has a class called train. Unlike a split's folder of that name, it holds its images itself.
    like_splits = set(filter(split_in, {path[-1] for path in paths.values() if path}))
    folders = defaultdict(list)
    for image, path in paths.items():
        for depth, name in enumerate(path, 1):
            if depth == len(path) or name not in like_splits:
                folders[_less_splits("/".join(path[:depth]))].append(image)
    return folders


@functools.lru_cache
def _less_splits(path: str) -> str:
    parts = path_parts(path)
    return "/".join([*(part for part in parts[:-1] if not split_in(part)), *parts[-1:]])
