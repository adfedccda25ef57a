"""Tables that give each image's label, and perhaps its split."""

import logging
import posixpath
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace

from maml.data.io.files import naming
from maml.data.io.images import is_image_name
from maml.data.io.text_files import DELIMITERS, heading_key, path_parts, split_rows
from maml.data.sampling.class_splits import SPLIT_OF_WORD, UNSPLIT, Splits, grouped, split_in
from maml.errors import UserError, some_of

# Headings, without case, spaces or punctuation. Of several in one table, the earliest here is used.
_FILE = (
    *("filename", "filepath", "path", "file", "imagepath", "imagefile", "imagename", "image", "img"),
    *("filenames", "files", "images", "imageid", "id", "name"),
)
LABEL_HEADINGS = ("label", "class", "classname", "labelname", "category", "labels", "classes", "target")
_SPLIT = ("split", "subset", "set", "partition")
# How far down a heading is looked for.
_TOP_ROWS = 50

Parts = tuple[str, ...]
Rows = list[tuple[int, list[str]]]

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Entry:
    """One row. Without a `label`, the image's folder is its class."""

    table: str
    line: int
    file: str
    label: str | None
    split: str

    def __str__(self) -> str:
        return f"{self.table}, line {self.line}: {self.file}"


def read_table(name: str, text: str, split: str = UNSPLIT) -> list[Entry] | None:
    """The table's rows, or None if it names no images. A column of splits counts where `split` is unknown."""
    top = "\n".join(text.lstrip().split("\n", _TOP_ROWS)[:_TOP_ROWS])
    with naming(name):
        tops = {delimiter: split_rows(top, delimiter) for delimiter in (*DELIMITERS, " ")}
        counts = {delimiter: _count_images(rows) for delimiter, rows in tops.items()}
        for strict in (True, False):
            for delimiter in DELIMITERS:
                if (place := _heading_row(tops[delimiter], strict)) is not None:
                    return _under_heading(name, split_rows(text, delimiter)[place:], split)
            if strict and any(counts.values()):
                # Names have spaces too, so a space parts the cells only if nothing else can.
                best = max(DELIMITERS, key=counts.__getitem__)
                delimiter = best if counts[best] else " "
                return _without_heading(name, split_rows(text, delimiter), split)
    return None


class ImageFinder:
    """Finds the image that a row means, however much of its path the row gives."""

    def __init__(self, images: Iterable[str]) -> None:
        self._paths = {image: tuple(path_parts(image)) for image in images}
        self._folders = {folder.casefold() for path in self._paths.values() for folder in path[:-1]}
        self._all_in_one_folder = len({path[:-1] for path in self._paths.values()}) == 1
        self._by_end: dict[Parts, list[str]] = defaultdict(list)
        for image, path in self._paths.items():
            for end in _ends(tuple(part.casefold() for part in path)):
                self._by_end[end].append(image)
        self._groups: dict[Hashable, dict[Hashable, list[str]]] = {}

    def find(self, entry: Entry) -> list[str]:
        """The images that fit best: one, unless the row is wrong or unclear."""
        parts = tuple(path_parts(entry.file))
        folded = tuple(part.casefold() for part in parts)
        end = next((folded[start:] for start in range(len(parts)) if folded[start:] in self._by_end), None)
        if end is None or (end != folded and self._names_another_folder(folded, end)):
            return []
        # Names may repeat in thousands of folders, so each preference is a look-up and not a search.
        preferences: list[tuple[Hashable, Callable[[Parts], Iterable[Hashable]]]] = [
            ((*path_parts(entry.table)[:-1], *parts), lambda path: [path]),
            (parts[-len(end) :], _ends),
            (entry.label, lambda path: path[:-1]),
            ((entry.split, ""), lambda path: map(split_in, path[:-1])),
        ]
        found = self._by_end[end]
        for rank, (wanted, keys_of) in enumerate(preferences):
            if len(found) > 1:
                found = self._grouped(found, rank, keys_of).get(wanted, found)
        return found

    def _names_another_folder(self, row: Parts, end: Parts) -> bool:
        """Whether a row that fits only by its `end` means a missing file.

        The rest of its path may instead be where the images were when the table was made.
        """
        if row[-len(end) - 1] in self._folders:
            return True
        in_folders = not self._all_in_one_folder and len(self._paths[self._by_end[end][0]]) > 1
        return len(end) == 1 and in_folders

    def _grouped(
        self, images: list[str], rank: int, keys_of: Callable[[Parts], Iterable[Hashable]]
    ) -> dict[Hashable, list[str]]:
        """`images` by their keys. Each list that comes here is kept by this object, so its id lasts."""
        if (id(images), rank) not in self._groups:
            groups = self._groups[id(images), rank] = {}
            for image in images:
                for key in set(keys_of(self._paths[image])):
                    groups.setdefault(key, []).append(image)
        return self._groups[id(images), rank]


def _ends(path: Parts) -> set[Parts]:
    """Each way to name a file by the end of its path, with and without its extension."""
    names = path[-1], posixpath.splitext(path[-1])[0]
    return {(*path[start:-1], name) for start in range(len(path)) for name in names}


def label_images(entries: Sequence[Entry], finder: ImageFinder, *, partial: bool) -> Splits[str]:
    """The images that the rows name. With `partial`, a row without its image is no error."""
    taken: dict[str, tuple[Entry, str]] = {}
    missing, unclear, clashing, repeated = [], [], [], []
    for entry in entries:
        found = finder.find(entry)
        if not found:
            missing.append(str(entry))
            continue
        if len(found) > 1:
            unclear.append(f"{entry} may be {found[0]} or {found[1]}")
            continue
        label = entry.label or "".join(path_parts(found[0])[-2:-1])
        first, first_label = taken.setdefault(found[0], (entry, label))
        if (first.split, first_label) != (entry.split, label):
            clashing.append(f"{entry} is {label}, and {first_label} in {first.table}, line {first.line}")
        elif first is not entry:
            repeated.append(str(entry))

    def report(lines: list[str], fault: str) -> str:
        return f"{len(lines):,} of the {len(entries):,} rows of labels {fault}:\n{some_of(lines)}"

    if missing and not (partial and taken):
        raise UserError(f"{report(missing, 'name no image')}\nAdd the images, or correct or remove the rows.")
    if unclear:
        raise UserError(f"{report(unclear, 'fit several images')}\nGive more of each path.")
    if clashing:
        fault = "give an image a second label or split"
        raise UserError(f"{report(clashing, fault)}\nKeep one row for each image.")
    if not any(entry.label for entry in entries) and len({label for _, label in taken.values()}) < 2:
        raise UserError(
            f"{entries[0].table} gives no labels, and no folders divide the images into classes. "
            "Add a column named label."
        )
    if missing:
        log.warning("%s", report(missing, "name no image, and are left out"))
    if repeated:
        log.warning("%s", report(repeated, "repeat an earlier row, and count once"))
    return grouped((entry.split, label, image) for image, (entry, label) in taken.items())


def _column(cells: list[str], headings: Sequence[str]) -> int | None:
    keys = [heading_key(cell) for cell in cells]
    return next((keys.index(heading) for heading in headings if heading in keys), None)


def _heading_row(rows: Rows, strict: bool) -> int | None:
    """A row that names the column of files, and that of labels or, unless `strict`, just one other."""
    for place, (_, cells) in enumerate(rows):
        labelled = _column(cells, LABEL_HEADINGS) is not None if strict else sum(map(bool, cells)) == 2
        if labelled and _column(cells, _FILE) is not None:
            return place
        if any(map(is_image_name, cells)):
            break
    return None


def _under_heading(name: str, rows: Rows, split: str) -> list[Entry]:
    (_, heading), *body = rows
    files, labels = _column(heading, _FILE), _column(heading, LABEL_HEADINGS)
    assert files is not None
    splits = None if split else _column(heading, _SPLIT)
    if labels is None:
        other = next(place for place, cell in enumerate(heading) if cell and place != files)
        values = [cells[other] for _, cells in body if cells != heading and len(cells) > other]
        if heading_key(heading[other]) == "split" or _are_splits(values):
            splits = None if split else other
        else:
            labels, splits = other, None
    entries, faults = [], []
    for line, cells in body:
        if cells == heading or (cells[0].startswith("#") and not any(map(is_image_name, cells))):
            continue
        cells = cells + [""] * (len(heading) - len(cells))
        told = (split, "") if splits is None else split_in(cells[splits])
        label = None if labels is None else cells[labels]
        if any(cells[len(heading) :]):
            faults.append(f"line {line} has more cells than the heading")
        elif "\n" in cells[files] + (label or ""):
            faults.append(f"line {line} leaves a quotation mark open")
        elif not cells[files] or label == "":
            faults.append(f"line {line} has no {heading[(labels or 0) if cells[files] else files]}")
        elif told is None:
            faults.append(f"line {line} has the split {cells[splits or 0]!r}, not train, val or test")
        else:
            entries.append(Entry(name, line, cells[files], label, told[0]))
    _check_rows(entries, faults)
    return entries


def _without_heading(name: str, rows: Rows, split: str) -> list[Entry]:
    entries: list[Entry] = []
    faults: list[str] = []
    for line, cells in rows:
        images = [cell for cell in cells if is_image_name(cell)]
        others = [cell for cell in cells if cell and not is_image_name(cell)]
        if len(images) == 1 and len(others) <= 1:
            entries.append(Entry(name, line, images[0], others[0] if others else None, split))
        elif images:
            raise UserError(
                f"line {line} has {len(images + others)} cells, and no heading says which is the label. "
                "Head two of the columns filename and label."
            )
        elif entries and not cells[0].startswith("#"):
            faults.append(f"line {line} names no image")
    if _are_splits([entry.label or "" for entry in entries]):
        entries = [
            replace(e, label=None, split=split or SPLIT_OF_WORD[str(e.label).casefold()]) for e in entries
        ]
        _check_rows(entries, faults)
        return entries
    # A list of bare paths takes its labels from their folders, but a gap in a column of labels is a slip.
    if any(entry.label for entry in entries):
        faults += [f"line {entry.line} has no label" for entry in entries if not entry.label]
    elif not any(len(path_parts(entry.file)) > 1 for entry in entries):
        raise UserError("it has no labels. It needs the columns filename and label.")
    _check_rows(entries, faults)
    return entries


def _are_splits(values: list[str]) -> bool:
    """Whether a table's second column is one of splits. The images' folders then give the labels."""
    return bool(values) and all(value.casefold() in SPLIT_OF_WORD for value in values)


def _check_rows(entries: list[Entry], faults: list[str]) -> None:
    if faults:
        raise UserError(f"{len(faults):,} of its rows must be corrected or removed:\n{some_of(faults)}")
    if not entries:
        raise UserError("it has a heading and no rows. Fill it in or remove it.")


def _count_images(rows: Rows) -> int:
    """Rows that name an image, and twice those in which the delimiter has parted it from something else."""
    counts = (min(sum(map(bool, cells)), 2) for _, cells in rows if any(map(is_image_name, cells)))
    return sum(counts)
