"""Divide named classes into training, validation and test classes, and check that episodes fit them."""

import logging
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

from maml.data.io.cache import digest
from maml.data.io.image_files import warn_left_out
from maml.data.io.marks import Marks
from maml.data.sampling.classes import ClassSampler, Examples
from maml.data.sampling.samples import SPLITS
from maml.errors import UserError, some_of
from maml.validation import check_count

T = TypeVar("T")

# By split, then by class, the examples. Data that comes without splits is all under UNSPLIT.
Splits = dict[str, dict[str, list[T]]]
UNSPLIT = ""
# CIFAR-FS's and mini-ImageNet's.
VALIDATION_SHARE, TEST_SHARE = 0.16, 0.2

SPLIT_OF_WORD = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class EpisodePlan:
    """The episodes that are wanted, and how to come by classes for them. `load_folder` has the meanings."""

    ways: int
    shots: int
    queries: int
    rotate: bool = False
    split_ways: int | None = None
    min_examples: int = 0
    resplit: bool = False
    #: Then each "class" is a task of its own, and there is one way.
    regression: bool = False

    @property
    def _noun(self) -> str:
        return "tasks" if self.regression else "classes"

    def __post_init__(self) -> None:
        check_count("ways", self.ways, least=1 if self.regression else 2)
        check_count("shots", self.shots)
        check_count("queries", self.queries)
        check_count("min_examples", self.min_examples, least=0)
        if self.split_ways is not None:
            check_count("split_ways", self.split_ways, least=2)

    def divide(self, given: Splits[T], what: str, *, adjustable: bool = True) -> Splits[T]:
        """All three splits, each fit for the episodes. Those that are not `given` are made.

        Errors suggest `min_examples` only if the caller's own arguments make that `adjustable`.
        """
        if self.resplit or len(given) == 1:
            given = {UNSPLIT: pooled(given)}
        _check_disjoint(given, what, self._noun)
        given = self._large_enough(given, what, adjustable)
        splits = self._complete(given, what)
        for split in ("test", "train", "validation"):
            if (count := len(splits[split])) < self.ways:
                made = splits[split].keys() != given.get(split, {}).keys()
                other = (
                    f"set split_ways to {self.ways}, which may move a run's training classes into its test"
                    if made
                    else "add classes to that split"
                )
                raise UserError(
                    f"ways is {self.ways}, but the {split} split of {what} has only {count} {self._noun}. "
                    f"Lower ways, or {other}."
                )
        return splits

    def sampler(
        self,
        examples: Examples,
        classes: Mapping[str, list[int]],
        marks: Marks,
        targets: Tensor | None = None,
    ) -> ClassSampler:
        names = sorted(classes)
        members = [torch.tensor(classes[name], device="cpu") for name in names]
        return ClassSampler(
            examples, members, self.ways, self.shots, self.queries, self.rotate, names, marks, targets
        )

    def _large_enough(self, given: Splits[T], what: str, adjustable: bool) -> Splits[T]:
        sizes = sorted((len(items), name) for classes in given.values() for name, items in classes.items())
        dropped = [f"{name}: {size}" for size, name in sizes if size < self.min_examples]
        reason = f"for having fewer than {self.min_examples} examples"
        warn_left_out(dropped, f"of the {len(sizes)} {self._noun} of {what}, {reason}")
        needed = self.shots + self.queries
        if small := [f"{name}: {size}" for size, name in sizes if self.min_examples <= size < needed]:
            some_fit = adjustable and sizes[-1][0] >= needed
            raise UserError(
                f"shots + queries is {self.shots} + {self.queries} = {needed}, but {len(small):,} of the "
                f"{len(sizes):,} {self._noun} of {what} cannot give that many examples:\n{some_of(small)}\n"
                "Lower shots or queries, or add examples"
                + (f", or set min_examples to {needed} to leave such {self._noun} out." if some_fit else ".")
            )
        return {
            split: {name: items for name, items in classes.items() if len(items) >= self.min_examples}
            for split, classes in given.items()
        }

    def _complete(self, given: Splits[T], what: str) -> Splits[T]:
        least, splits = self.split_ways or self.ways, dict(given)
        if UNSPLIT in splits:
            classes = splits.pop(UNSPLIT)
            if self.regression and len(classes) < 2:
                raise UserError(
                    f"It takes a task to train on and another to test on, and {what} has {len(classes)}."
                )
            if len(classes) < 2 * least:
                keys = "ways" if least == self.ways else "ways and split_ways"
                lower = f", or lower {keys} to {len(classes) // 2}" if len(classes) >= 4 else ""
                raise UserError(
                    f"{least}-way tasks need {2 * least} classes, {least} to train on and {least} others to "
                    f"test on, and {what} has {len(classes)}. Add classes{lower}."
                )
            splits["test"], splits["train"] = _take(classes, max(least, round(TEST_SHARE * len(classes))))
        elif "train" not in splits:
            raise UserError(f"{what} has no train split. Add one, or set resplit to true to split it anew.")
        elif "test" not in splits:
            log.warning("%s has no test split, so its validation %s are kept for the test.", what, self._noun)
            splits["test"] = splits.pop("validation")
        if "validation" not in splits:
            classes = splits["train"]
            if len(classes) >= 2 * least:
                count = max(least, round(VALIDATION_SHARE / (1 - TEST_SHARE) * len(classes)))
                splits["validation"], splits["train"] = _take(classes, count)
            else:
                log.warning(
                    "%s has too few %s to hold %d out for validation, which therefore uses the training "
                    "%s and will flatter the model.",
                    *(what, self._noun, least, self._noun),
                )
                splits["validation"] = classes
        counts = ", ".join(f"{len(splits[split]):,} {split}" for split in SPLITS)
        log.info("%s of %s: %s.", self._noun.capitalize(), what, counts)
        return splits


def split_in(name: str) -> tuple[str, str] | None:
    """The split that a name such as "meta_val" or "CIFAR_FS_train" tells, and the rest of the name."""
    words = re.findall(r"[^\W_]+", name.casefold())
    places = [place for place, word in enumerate(words) if word in SPLIT_OF_WORD]
    if len(places) != 1:
        return None
    return SPLIT_OF_WORD[words.pop(places[0])], " ".join(words)


def grouped(entries: Iterable[tuple[str, str, T]]) -> Splits[T]:
    """Gather `(split, class, example)` entries."""
    splits: Splits[T] = {}
    for split, name, item in entries:
        splits.setdefault(split, {}).setdefault(name, []).append(item)
    return splits


def pooled(splits: Splits[T]) -> dict[str, list[T]]:
    pool = defaultdict(list)
    for split in sorted(splits):
        for name, items in splits[split].items():
            pool[name].extend(items)
    return dict(pool)


def shared_classes(splits: Splits[T]) -> list[str]:
    """A line for each class that is in several splits."""
    places = defaultdict(list)
    for split in SPLITS:
        for name in splits.get(split, ()):
            places[name].append(split)
    return [f"{name}: {' and '.join(found)}" for name, found in sorted(places.items()) if len(found) > 1]


def _check_disjoint(splits: Splits[T], what: str, noun: str) -> None:
    if shared := shared_classes(splits):
        raise UserError(
            f"A few-shot test needs {noun} that training never saw, but {what} has {len(shared):,} of its "
            f"{len(pooled(splits)):,} {noun} in more than one split:\n{some_of(shared)}\n"
            f"Keep each in one split, or set resplit to true to pool the splits and divide the {noun} anew."
        )


def _take(classes: dict[str, list[T]], count: int) -> tuple[dict[str, list[T]], dict[str, list[T]]]:
    # Ordering by a hash of the name is a shuffle that no seed, library version or directory order changes.
    order = sorted(classes, key=lambda name: digest([name]))
    return {name: classes[name] for name in order[:count]}, {name: classes[name] for name in order[count:]}
