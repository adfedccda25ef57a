"""Marks: short digests of examples, by which a run recognises its data wherever that is kept."""

import hashlib
from collections.abc import Callable
from typing import Any

import numpy as np

from maml.randomness import seeded_for_transforms

# From groups of rows to the marks of each group's examples.
Marks = Callable[[list[list[int]]], list[list[str]]]

# Of a data set whose items are made on demand, about so many are read in each split, and of each class a few.
_PROBED, _PROBED_PER_GROUP = 1024, 4


def mark(value: Any) -> str:
    """Of bytes, an array or a PIL image."""
    return hashlib.sha256(value if isinstance(value, bytes) else np.asarray(value).tobytes()).hexdigest()[:12]


def marks_of_rows(examples: Any, groups: list[list[int]]) -> list[list[str]]:
    return [[mark(examples[row]) for row in rows] for rows in groups]


def probed_marks(read: Callable[[int], Any], groups: list[list[int]]) -> list[list[str]]:
    """Of evenly spread items, with random transforms held fixed. Items that do not repeat get no marks."""

    def mark_at(row: int) -> str:
        with seeded_for_transforms(0):
            return mark(read(row))

    each = max(_PROBED // len(groups), _PROBED_PER_GROUP)
    chosen = [rows[:: -(-len(rows) // each)] for rows in groups]
    marks = [[mark_at(row) for row in rows] for rows in chosen]
    repeats = all(mark_at(rows[0]) == found[0] for rows, found in zip(chosen, marks, strict=True))
    return marks if repeats else [[] for _ in groups]
