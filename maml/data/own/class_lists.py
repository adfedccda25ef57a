"""Lists that name the class folders of each split, one a line."""

import difflib
import logging
import posixpath
from collections import defaultdict
from collections.abc import Mapping, Sequence

from maml.data.io.text_files import DELIMITERS, heading_key, path_parts, split_rows
from maml.data.own.label_tables import LABEL_HEADINGS
from maml.data.sampling.class_splits import Splits, split_in
from maml.errors import UserError, some_of

Folder = tuple[str, ...]

log = logging.getLogger(__name__)


def list_classes(
    lists: Mapping[str, tuple[str, str]], images: Sequence[str], *, partial: bool
) -> Splits[str]:
    """The images of the listed classes, given each split's file name and text.

    With `partial`, a class without a folder is no error.
    """
    folders = _Folders(images)
    splits: Splits[str] = {}
    titles, missing = [], []
    for split, (name, text) in lists.items():
        classes = splits[split] = {}
        for number, line in enumerate(text.split("\n"), 1):
            if found := folders.named_in(line):
                classes[_class_name(found)] = folders.images_of(found, line)
            elif heading_key(line) and not line.lstrip().startswith("#"):
                if classes:
                    missing.append(f"{name}, line {number}: {line.strip()}")
                elif heading_key(line) not in LABEL_HEADINGS:
                    titles.append((f"{name}, line {number}: {line.strip()}", line.strip()))
        if not classes:
            raise UserError(
                f"{name} names none of the folders of images. Give one class folder's name on each line."
            )
    # Above the first class, a line is a title unless it looks like a slip for a folder that no list has.
    listed = {image for classes in splits.values() for found in classes.values() for image in found}
    unlisted = {folder[-1] for folder, found in folders.images.items() if found[0] not in listed}
    slips = [place for place, line in titles if difflib.get_close_matches(line, unlisted, 1, 0.75)]
    if missing := slips + missing:
        report = f"{len(missing):,} of the listed classes cannot be found as folders of images:\n"
        if not partial:
            raise UserError(f"{report}{some_of(missing)}\nAdd the folders, or correct or remove the lines.")
        log.warning("%s%s", report, some_of(missing))
    if skipped := [place for place, _ in titles if place not in slips]:
        log.warning("These lines name no folder of images, and are taken for titles:\n%s", some_of(skipped))
    return _named_briefly(splits)


class _Folders:
    def __init__(self, images: Sequence[str]) -> None:
        self.images: dict[Folder, list[str]] = defaultdict(list)
        for image in images:
            path = path_parts(image)
            for depth in range(1, len(path)):
                self.images[tuple(path[:depth])].append(image)
        self._by_name = defaultdict(list)
        for folder in self.images:
            self._by_name[folder[-1].strip().casefold()].append(folder)

    def named_in(self, line: str) -> list[Folder]:
        """The folders that the whole line names, or else its first cell that names any."""
        if found := self._named(line.strip()):
            return found
        rows = (row for delimiter in DELIMITERS for _, row in split_rows(line, delimiter))
        return next(filter(None, (self._named(cell) for row in rows for cell in row)), [])

    def images_of(self, found: list[Folder], line: str) -> list[str]:
        """A class may have a part in each split's folder, as CIFAR-100's has, but not two copies."""
        if len({_less_splits(folder) for folder in found}) > 1:
            raise UserError(
                f"The listed class {line.strip()} may be {'/'.join(found[0])} or {'/'.join(found[1])}. "
                "Give more of its path in the list, or move one copy away."
            )
        return [image for folder in found for image in self.images[folder]]

    def _named(self, text: str) -> list[Folder]:
        parts = path_parts(text)
        found = self._by_name.get(parts[-1].casefold(), []) if parts else []
        # CIFAR-100 has a class called train, which must not be taken for a split's folder.
        if parts and split_in(parts[-1]):
            found = [folder for folder in found if self._holds_images(folder)] or found
        for length in range(len(parts), 0, -1):
            if exact := [folder for folder in found if list(folder[-length:]) == parts[-length:]]:
                return exact
        return found

    def _holds_images(self, folder: Folder) -> bool:
        return any(len(path_parts(image)) == len(folder) + 1 for image in self.images[folder])


def _less_splits(folder: Folder) -> Folder:
    return (*(part for part in folder[:-1] if not split_in(part)), folder[-1])


def _class_name(found: list[Folder]) -> str:
    return "/".join(_less_splits(found[0]))


def _named_briefly(splits: Splits[str]) -> Splits[str]:
    """Drop the folders that all classes share from their names."""
    parents = [posixpath.dirname(name) for classes in splits.values() for name in classes]
    shared = posixpath.commonpath(parents) + "/"
    return {
        split: {name.removeprefix(shared): images for name, images in classes.items()}
        for split, classes in splits.items()
    }
