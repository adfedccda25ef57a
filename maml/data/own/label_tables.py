"""Tables that give each image's label, and perhaps its split."""

import logging
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from maml.data.io.image_files import some_of
from maml.data.io.images import is_image_name
from maml.data.io.text_files import DELIMITERS, path_parts, split_rows
from maml.data.sampling.class_splits import UNSPLIT, Splits, grouped, split_in
from maml.errors import UserError

# Headings, without case, spaces or punctuation. Of several in one table, the earliest here is used.
_FILE = (
    *("filename", "filepath", "path", "file", "imagepath", "imagefile", "imagename", "image", "img"),
    *("filenames", "files", "images", "imageid", "id", "name"),
)
LABEL_HEADINGS = ("label", "class", "classname", "labelname", "category", "labels", "classes", "target")
_SPLIT = ("split", "subset", "set", "partition")
# How far down a heading is looked for.
_TOP_ROWS = 50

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
    try:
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
    except UserError as error:
        raise UserError(f"{name} cannot be used: {error}") from error
    return None


class ImageFinder:
    """Finds the image that a row means, however much of its path the row gives."""

    def __init__(self, images: Iterable[str]) -> None:
        self._by_name = defaultdict(list)
        for image in images:
            last = path_parts(image)[-1].casefold()
            self._by_name[last].append(image)
            self._by_name[posixpath.splitext(last)[0]].append(image)

    def find(self, entry: Entry) -> list[str]:
        """The images that fit best: one, unless the row is wrong or unclear."""
        parts = path_parts(entry.file)
        found = self._by_name.get(parts[-1].casefold(), []) if parts else []
        if len(found) <= 1:
            return found
        beside = [*path_parts(entry.table)[:-1], *parts]

        def fit(image: str) -> tuple[int, ...]:
            path = path_parts(image)
            in_split = any(split_in(folder) == (entry.split, "") for folder in path[:-1])
            folded = _shared_end([part.casefold() for part in path], [part.casefold() for part in parts])
            return path == beside, folded, _shared_end(path, parts), entry.label in path[:-1], in_split

        fits = [fit(image) for image in found]
        best = max(fits)
        return [image for image, value in zip(found, fits, strict=True) if value == best]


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
    if missing:
        log.warning("%s", report(missing, "name no image, and are left out"))
    if repeated:
        log.warning("%s", report(repeated, "repeat an earlier row, and count once"))
    return grouped((entry.split, label, image) for image, (entry, label) in taken.items())


def heading_key(cell: str) -> str:
    return re.sub(r"[\W_]", "", cell.casefold())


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
    if labels is None:
        labels = next(place for place, cell in enumerate(heading) if cell and place != files)
    splits = None if split else _column(heading, _SPLIT)
    entries, faults = [], []
    for line, cells in body:
        if cells == heading or (cells[0].startswith("#") and not any(map(is_image_name, cells))):
            continue
        cells = cells + [""] * (len(heading) - len(cells))
        told = (split, "") if splits is None else split_in(cells[splits])
        if any(cells[len(heading) :]):
            faults.append(f"line {line} has more cells than the heading")
        elif "\n" in cells[files] + cells[labels]:
            faults.append(f"line {line} leaves a quotation mark open")
        elif not (cells[files] and cells[labels]):
            faults.append(f"line {line} has no {heading[labels if cells[files] else files]}")
        elif told is None:
            faults.append(f"line {line} has the split {cells[splits or 0]!r}, not train, val or test")
        else:
            entries.append(Entry(name, line, cells[files], cells[labels], told[0]))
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
    # A list of bare paths takes its labels from their folders, but a gap in a column of labels is a slip.
    if any(entry.label for entry in entries):
        faults += [f"line {entry.line} has no label" for entry in entries if not entry.label]
    elif not any(len(path_parts(entry.file)) > 1 for entry in entries):
        raise UserError("it has no labels. It needs the columns filename and label.")
    _check_rows(entries, faults)
    return entries


def _check_rows(entries: list[Entry], faults: list[str]) -> None:
    if faults:
        raise UserError(f"{len(faults):,} of its rows must be corrected or removed:\n{some_of(faults)}")
    if not entries:
        raise UserError("it has a heading and no rows. Fill it in or remove it.")


def _count_images(rows: Rows) -> int:
    """Rows that name an image, and twice those in which the delimiter has parted it from something else."""
    counts = (min(sum(map(bool, cells)), 2) for _, cells in rows if any(map(is_image_name, cells)))
    return sum(counts)


def _shared_end(path: list[str], parts: list[str]) -> int:
    pairs = list(zip(reversed(path), reversed(parts), strict=False))
    return next((count for count, (one, other) in enumerate(pairs) if one != other), len(pairs))
