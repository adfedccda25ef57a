"""Divide named classes into training, validation and test classes, and check that episodes fit them."""

import logging
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar

import torch
from torch import Tensor

from maml.data.io.cache import digest
from maml.data.io.files import warn_left_out
from maml.data.io.marks import Marks
from maml.data.sampling.classes import ClassSampler, Examples
from maml.data.sampling.episodes import TaskSet
from maml.data.sampling.samples import SPLITS
from maml.errors import UserError, some_of
from maml.validation import Count, CountOrZero, Range, check_count, check_fields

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
    shots: Count
    queries: Count
    rotate: bool = False
    split_ways: Annotated[int, Range(2)] | None = None
    min_examples: CountOrZero = 0
    resplit: bool = False
    #: Then each "class" is a task of its own, and there is one way.
    regression: bool = False

    @property
    def _noun(self) -> str:
        return "tasks" if self.regression else "classes"

    def __post_init__(self) -> None:
        check_count("ways", self.ways, least=1 if self.regression else 2)
        check_fields(self)

    def divide(self, given: Splits[T], what: str, *, adjustable: bool = True) -> Splits[T]:
        """All three splits, fit for the episodes and sorted by class. Those not `given` are made.

        Errors suggest `min_examples` and `resplit` only if the caller's own arguments make them `adjustable`.
        """
        if self.resplit or len(given) == 1:
            given = {UNSPLIT: pooled(given)}
        if shared := shared_classes(given):
            resplit = f", or set resplit to true to pool the splits and divide the {self._noun} anew"
            raise UserError(
                f"A few-shot test needs {self._noun} that training never saw, but {what} has {len(shared):,} "
                f"of its {len(pooled(given)):,} {self._noun} in more than one split:\n{some_of(shared)}\n"
                f"Keep each in one split{resplit * adjustable}."
            )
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

    def tasks(
        self,
        name: str,
        examples: Examples,
        splits: Mapping[str, Mapping[str, Sequence[int]]],
        marks: Marks | None = None,
        targets: Tensor | None = None,
        **fields: Any,
    ) -> TaskSet:
        """From the rows of each split's classes, whose order decides the draws. `fields` go to `TaskSet`."""
        episode = (self.ways, self.shots, self.queries, self.rotate)
        for split in SPLITS:
            members = [torch.tensor(rows, device="cpu") for rows in splits[split].values()]
            fields[split] = ClassSampler(examples, members, *episode, [*splits[split]], marks, targets, split)
        fields.setdefault("synthetic", False)
        shape, outputs = tuple(examples.shape[1:]), self.ways if targets is None else targets.shape[-1]
        return TaskSet(name, input_shape=shape, outputs=outputs, classification=targets is None, **fields)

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
            split: {
                name: classes[name] for name in sorted(classes) if len(classes[name]) >= self.min_examples
            }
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


def shuffled(names: Iterable[str]) -> list[str]:
    """In the order of their hashes, which no seed, library version or directory order changes."""
    return sorted(names, key=lambda name: digest([name]))


def _take(classes: dict[str, list[T]], count: int) -> tuple[dict[str, list[T]], dict[str, list[T]]]:
    rest = dict(classes)
    return {name: rest.pop(name) for name in sorted(shuffled(classes)[:count])}, rest
