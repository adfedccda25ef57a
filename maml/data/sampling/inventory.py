"""What a run remembers of its data: each split's classes, and digests of their contents.

An example's digest is its *mark*. No path enters a mark, so data may move. A class is remembered by its
name and by a few of its marks, which find it again after it has been renamed, or has gained or lost examples.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from maml.data.io.cache import digest
from maml.data.io.marks import marks_of_rows
from maml.data.io.text_files import as_typed
from maml.data.sampling.classes import ClassSampler
from maml.data.sampling.episodes import TaskSet
from maml.data.sampling.samples import SPLITS, SampleSet
from maml.errors import UserError, some_of

# By class: the number of examples, the digest of all their marks, and the lowest marks, parted by spaces.
Classes = dict[str, str]

_MARKS_KEPT = 3
_NAMED = 5


@dataclass(frozen=True)
class Inventory:
    """Plain values, which a checkpoint and `data.json` both hold."""

    #: Of the classes, contents and splits that the data itself gives.
    fingerprint: str
    #: The splits that the run uses. They differ from the data's own once the run has accepted a change.
    splits: dict[str, Classes]
    #: Classes that the run trained on, as they were before they changed or were removed.
    trained_earlier: Classes = field(default_factory=dict)

    @classmethod
    def read(cls, stored: Any) -> "Inventory | None":
        return None if stored is None else cls(**stored)

    def changes_since(self, earlier: "Inventory") -> list[str]:
        """A line for each kind of difference."""
        old, new = _by_class(earlier), _by_class(self)
        kept = old.keys() & new.keys()
        moved = {name for name in kept if old[name].keys() != new[name].keys()}
        kinds = {
            "that are missing": old.keys() - kept,
            "that are new": new.keys() - kept,
            "with other examples": {n for n in kept if {*old[n].values()} != {*new[n].values()}},
            "in another split": moved,
        }
        return [f"{kind}: {some_of(sorted(names), _NAMED, ', ')}" for kind, names in kinds.items() if names]


class DataIndex:
    """The data that is at hand now, to be compared with an `Inventory`."""

    def __init__(self, data: TaskSet | SampleSet) -> None:
        self._data = data
        self._marks: dict[str, list[str]] = {}
        splits: dict[str, Classes] = {split: {} for split in SPLITS}
        for split in SPLITS:
            for name, count, marks in _classes(data, split):
                self._marks[name] = marks = sorted(marks)
                splits[split][name] = " ".join([str(count), digest(marks)[:16], *marks[:_MARKS_KEPT]])
        lines = sorted(f"{split} {name} {entry}" for split in SPLITS for name, entry in splits[split].items())
        self.inventory = Inventory(digest(lines), splits)

    def in_splits_of(self, run: Inventory) -> tuple[TaskSet, Inventory]:
        """The tasks with each class that the run knows in the run's split, and the run's new inventory."""
        found, _ = self._found_in(run)
        splits: dict[str, Classes] = {split: {} for split in SPLITS}
        for name, own in _by_class(self.inventory).items():
            entry = next(iter(own.values()))
            unchanged = [split for split in SPLITS if run.splits[split].get(name) == entry]
            # Of the splits that a changed class draws on, the earliest: it is then never tested by mistake.
            for split in unchanged or [split for split in SPLITS if split in found[name]][:1] or own:
                splits[split][name] = entry
        if not splits["validation"].keys() - splits["train"].keys():  # Too few classes to hold any out.
            splits["validation"] = splits["train"]
        gone = {name: e for name, e in run.splits["train"].items() if splits["train"].get(name) != e}
        inventory = Inventory(self.inventory.fingerprint, splits, run.trained_earlier | gone)
        return self._with_classes({split: sorted(splits[split]) for split in SPLITS}), inventory

    def unseen_by(self, run: Inventory) -> tuple[TaskSet, list[str]]:
        """The tasks in their own splits, less the test classes that the run trained on, which it also names.

        Unrelated data sets share names such as 0 and 1, so names count only if some example is shared too.
        """
        (found, related), test = self._found_in(run), self.inventory.splits["test"]
        seen = [name for name in test if related and "train" in found[name]]
        return self._with_classes({"test": [name for name in test if name not in seen]}), seen

    def _found_in(self, run: Inventory) -> tuple[dict[str, set[str]], bool]:
        """By class, the splits in which the run has had its name or a mark. And whether it had any mark."""
        by_name: dict[str, set[str]] = defaultdict(set)
        by_mark: dict[str, set[str]] = defaultdict(set)
        for split, classes in (*run.splits.items(), ("train", run.trained_earlier)):
            for name, entry in classes.items():
                by_name[_loosely(name)].add(split)
                for mark in entry.split()[2:]:
                    by_mark[mark].add(split)
        shared = {name: [by_mark[m] for m in marks if m in by_mark] for name, marks in self._marks.items()}
        return {name: by_name[_loosely(name)].union(*shared[name]) for name in shared}, any(shared.values())

    def _with_classes(self, names: dict[str, list[str]]) -> TaskSet:
        tasks = self._data
        assert isinstance(tasks, TaskSet)
        samplers: dict[str, Any] = {split: getattr(tasks, split) for split in SPLITS}
        members = {n: rows for s in samplers.values() for n, rows in zip(s.names, s.members, strict=True)}
        for split, chosen in names.items():
            sampler = samplers[split]
            if len(chosen) < sampler.ways:
                raise UserError(
                    f"With the run's training classes kept out of the test, the {split} split has only "
                    f"{len(chosen)} classes, and data.ways is {sampler.ways}. Lower it, or add new classes."
                )
            if set(chosen) != set(sampler.names):  # The order of classes decides the episodes.
                samplers[split] = replace(sampler, names=chosen, members=[members[name] for name in chosen])
        return replace(tasks, **samplers)


def _classes(data: TaskSet | SampleSet, split: str) -> Iterator[tuple[str, int, list[str]]]:
    """Each class of a split, with its number of examples and their marks."""
    sampler = getattr(data, split)
    if isinstance(sampler, ClassSampler):
        names, groups = sampler.names, [rows.tolist() for rows in sampler.members]
    elif isinstance(sampler.groups, str):
        names, groups = [sampler.groups], [sampler.rows.tolist()]
    else:
        assert isinstance(data, SampleSet)
        labels = sampler.groups[sampler.rows]
        names = [data.classes[label] for label in np.unique(labels)]
        groups = [sampler.rows[labels == label].tolist() for label in np.unique(labels)]
    marks = sampler.marks(groups) if sampler.marks else marks_of_rows(np.asarray(sampler.examples), groups)
    return zip(names, map(len, groups), marks, strict=True)


def _by_class(inventory: Inventory) -> dict[str, dict[str, str]]:
    classes: dict[str, dict[str, str]] = defaultdict(dict)
    for split, entries in inventory.splits.items():
        for name, entry in entries.items():
            classes[name][split] = entry
    return dict(classes)


def _loosely(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", as_typed(name).casefold()).strip()
