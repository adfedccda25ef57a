"""Text files that label images: tables with a row for each image, and lists of each split's class folders."""

import difflib
import functools
import posixpath
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from maml.data.io.files import naming, refuse_all, warn_left_out
from maml.data.io.images import is_image_name
from maml.data.io.tables import DELIMITERS, find_heading, heading_key, parse_table, split_rows, top_rows
from maml.data.io.text_files import path_parts
from maml.data.sampling.class_splits import SPLIT_OF_WORD, UNSPLIT, split_in
from maml.errors import UserError

# Headings, without case, spaces or punctuation. Of several in one table, the earliest here is used.
_FILE = (
    *("filename", "filepath", "path", "file", "imagepath", "imagefile", "imagename", "image", "img"),
    *("filenames", "files", "images", "imageid", "id", "name"),
)
_LABEL = ("label", "class", "classname", "labelname", "category", "labels", "classes", "target")
_SPLIT = ("split", "subset", "set", "partition")

# An image's split, class and name.
ImageLabel = tuple[str, str, str]


@dataclass(frozen=True)
class Entry:
    """One row. Without a `label`, the image's folder is its class."""

    table: str
    line: int
    file: str
    label: str
    split: str

    def __str__(self) -> str:
        return f"{self.table}, row {self.line}: {self.file}"


def read_entries(name: str, text: str, split: str = UNSPLIT) -> list[Entry]:
    """The table's rows, or none if it names no images. A column of splits counts where `split` is unknown."""
    with naming(name):
        if not (heading := _heading(text)):
            return []
        table = parse_table(name, text, *heading)
    files, labels, splits = (_column(table.heading, names) for names in (_FILE, _LABEL, _SPLIT))
    if not labels:  # Of two columns, the one without the files holds either splits or labels.
        other = next((cell for cell in table.heading if cell and cell != files), "")
        holds_splits = heading_key(other) == "split" or all(
            cell.casefold() in SPLIT_OF_WORD for cell in table.texts(other)
        )
        labels, splits = ("", other) if holds_splits else (other, "")
    columns = map(table.texts, (files, labels, "" if split else splits))
    entries = []
    for (line, _), file, label, word in zip(table.rows, *columns, strict=True):
        if "\n" in file + label:
            raise UserError(f"{name}, row {line} leaves a quotation mark open.")
        if not (told := split_in(word) if word else (split, "")):
            raise UserError(f"{name}, row {line} has the split {word!r}, not train, val or test.")
        entries.append(Entry(name, line, file, label, told[0]))
    return entries


def _column(heading: list[str], names: Sequence[str]) -> str:
    return next((cell for name in names for cell in heading if heading_key(cell) == name), "")


def _heading(text: str) -> tuple[str, int, list[str]] | None:
    """The table's own heading, or else one that is made up to stand above its first image."""
    _, _, cells = own = find_heading(text, (*_FILE, *_LABEL))
    labelled = _column(cells, _LABEL) or sum(map(bool, cells)) == 2
    if _column(cells, _FILE) and labelled and not any(map(is_image_name, cells)):
        return own
    # Names have spaces too, so a space parts the cells only if nothing else can.
    for delimiters in (DELIMITERS, " "):
        rows = [(d, *row) for d in delimiters for row in top_rows(text, d) if any(map(is_image_name, row[1]))]
        if rows:
            delimiter, line, cells = max(rows, key=lambda row: sum(map(bool, row[2])))
            if sum(map(bool, cells)) > 2:
                raise UserError(
                    f"row {line} has over two cells, and no heading says which is the label. "
                    "Head two of the columns filename and label."
                )
            start = min(row[1] for row in rows if row[0] == delimiter) - 1
            return delimiter, start, ["filename" if is_image_name(one) else one and "value" for one in cells]
    return None


class PathFinder:
    """Finds the files or folders that a path may mean: the one that it names, or those that end so."""

    def __init__(self, paths: Iterable[str], *, optional_extension: bool = True) -> None:
        self._exact = {tuple(map(str.strip, path_parts(path))): path for path in paths}
        self._folders = {folder.casefold() for parts in self._exact for folder in parts[:-1]}
        self._in_one_folder = len({parts[:-1] for parts in self._exact}) == 1
        self._by_end: dict[tuple[str, ...], list[str]] = defaultdict(list)
        self._by_folded_end: dict[tuple[str, ...], list[str]] = defaultdict(list)
        for parts, path in self._exact.items():
            for name in {parts[-1], posixpath.splitext(parts[-1])[0] if optional_extension else parts[-1]}:
                for end in ((*parts[start:-1], name) for start in range(len(parts))):
                    self._by_end[end].append(path)
                    self._by_folded_end[tuple(map(str.casefold, end))].append(path)

    def find(self, path: str, table: str = "") -> list[str]:
        """A `path` starts from the folder of the `table` that gives it, if it can."""
        parts = path_parts(path)
        if exact := self._exact.get((*path_parts(table)[:-1], *parts)):
            return [exact]
        folded = tuple(map(str.casefold, parts))
        start = next((start for start in range(len(parts)) if folded[start:] in self._by_folded_end), None)
        if start is None:
            return []
        found = self._by_end.get(tuple(parts[start:])) or self._by_folded_end[folded[start:]]
        # What stands before the end that fits may be where the files once were. If it is one of their
        # folders, or if only the name fits a file in some other folder, the path means a missing file.
        only_name = start == len(parts) - 1 and "/" in found[0] and not self._in_one_folder
        if start and (folded[start - 1] in self._folders or only_name):
            return []
        return found


def label_images(entries: Sequence[Entry], finder: PathFinder, *, partial: bool) -> list[ImageLabel]:
    """The images that the rows name. With `partial`, a row without its image is no error."""
    taken: dict[str, tuple[Entry, str]] = {}
    missing, unclear, clashing, repeated = [], [], [], []
    for entry in entries:
        found = finder.find(entry.file, entry.table)
        if not found:
            missing.append(str(entry))
            continue
        if len(found) > 1:
            unclear.append(f"{entry} may be {found[0]} or {found[1]}")
        label = entry.label or "".join(path_parts(found[0])[-2:-1])
        first, first_label = taken.setdefault(found[0], (entry, label))
        if (first.split, first_label) != (entry.split, label):
            clashing.append(f"{entry} is {label}, and {first_label} in {first.table}, row {first.line}")
        elif first is not entry:
            repeated.append(str(entry))
    of_all = f"of the {len(entries):,} rows of labels"
    if not (partial and taken):
        refuse_all(missing, f"{of_all} name no image", "Add the images, or correct or remove the rows.")
    refuse_all(unclear, f"{of_all} fit several images", "Give more of each path.")
    refuse_all(clashing, f"{of_all} give an image a second label or split", "Keep one row for each image.")
    if not any(entry.label for entry in entries) and len({label for _, label in taken.values()}) < 2:
        raise UserError(
            f"{entries[0].table} gives no labels, and no folders divide the images into classes. "
            "Add a column named label."
        )
    warn_left_out(missing, f"{of_all}, as they name no image")
    warn_left_out(repeated, f"{of_all}, as they repeat an earlier row")
    return [(entry.split, label, image) for image, (entry, label) in taken.items()]


def list_classes(
    lists: Mapping[str, tuple[str, str]], images: Sequence[str], *, partial: bool
) -> list[ImageLabel]:
    """The images of the listed classes, given each split's file name and text.

    With `partial`, a class without a folder is no error.
    """
    folders = _class_folders(images)
    finder = PathFinder(folders, optional_extension=False)
    listed: dict[tuple[str, str], list[str]] = {}
    titles, missing = {}, []
    for split, (name, text) in lists.items():
        before = len(listed)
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
                listed[split, folder] = part or folders[folder]
            if not found and heading_key(line) and not line.startswith("#"):
                if len(listed) > before:
                    missing.append(place)
                elif heading_key(line) not in _LABEL:
                    titles[place] = line
        if len(listed) == before:
            raise UserError(f"{name} names no folder of images. Give one class folder's name on each line.")
    # Above the first class, a line is a title unless it looks like a slip for a folder that no list has.
    used = {folder for _, folder in listed}
    unlisted = [posixpath.basename(folder) for folder in folders.keys() - used]
    slips = [place for place, line in titles.items() if difflib.get_close_matches(line, unlisted, 1, 0.75)]
    missing, what = slips + missing, "listed classes that cannot be found as folders of images"
    if not partial:
        refuse_all(missing, what, "Add the folders, or correct or remove the lines.")
    warn_left_out(missing, what)
    warn_left_out([place for place in titles if place not in slips], "lines that are taken for titles")
    # A class's name leaves out the folders that all classes share.
    shared = posixpath.commonpath(list(map(posixpath.dirname, used))) + "/"
    return [
        (split, one.removeprefix(shared), image) for (split, one), part in listed.items() for image in part
    ]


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
