"""Checks of the values that users give, with messages that name the key and what it accepts.

A dataclass declares them on its fields, as in ``shots: Annotated[int, Range(1)]``, and calls `check_fields`.
"""

import difflib
import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import cache
from numbers import Integral, Real
from types import UnionType
from typing import Annotated, Any, Union, get_args, get_origin, get_type_hints

from maml.errors import UserError


@dataclass(frozen=True)
class Range:
    """Finite numbers from ``least`` to ``most``. ``above`` and ``below`` are bounds that are left out."""

    least: float = -math.inf
    most: float = math.inf
    above: float = -math.inf
    below: float = math.inf

    def holds(self, value: Any, *, whole: bool = False) -> bool:
        """NumPy's numbers count. True is no number, and 2.0 is no whole one."""
        is_number = isinstance(value, Integral if whole else Real) and not isinstance(value, bool)
        return is_number and self.least <= value <= self.most and self.above < value < self.below


@dataclass(frozen=True)
class Size(Range):
    """The range of a key that sets how much memory is needed. It is named when memory runs out."""


# PyTorch refuses a factor beyond float32's 3.4e38, and Adam's first step multiplies the rate.
_LARGEST_FACTOR = 1e35
NonNegative = Annotated[float, Range(0, _LARGEST_FACTOR)]
Positive = Annotated[float, Range(above=0, most=_LARGEST_FACTOR)]
Fraction = Annotated[float, Range(0, below=1)]
Count = Annotated[int, Range(1)]
CountOrZero = Annotated[int, Range(0)]


def check_number(key: str, value: Any, allowed: Range, *, whole: bool = False) -> Any:
    """Returns it as a plain ``int`` or ``float``."""
    if allowed.holds(value, whole=whole):
        return int(value) if whole else float(value)
    bounds = {"of at least": allowed.least, "above": allowed.above, "and below": allowed.below}
    if Range(above=allowed.most).holds(value):
        bounds = {"of at most": allowed.most}
    words = "".join(f" {word} {bound:,}" for word, bound in bounds.items() if math.isfinite(bound))
    kind = "whole " if whole else "" if words else "finite "
    raise UserError(f"{key} must be a {kind}number{words}, not {value!r}.")


def check_count(key: str, value: Any, least: int = 1) -> int:
    return int(check_number(key, value, Range(least), whole=True))


def check_choice(key: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise UserError(f"{key} cannot be {value!r}. {suggest(str(value), choices)}")


def check_fields(settings: Any, prefix: str = "") -> None:
    """Check each field of a dataclass that is annotated with a `Range`, choices or ``check(key, value)``."""
    kind: type = type(settings)
    for name, annotation in declared(kind).items():
        _check_value(prefix + name, getattr(settings, name), annotation)


@cache
def declared(kind: type) -> dict[str, Any]:
    return get_type_hints(kind, include_extras=True)


def _check_value(key: str, value: Any, annotation: Any) -> None:
    parts = get_args(annotation)
    if hasattr(annotation, "__metadata__"):
        kind, allowed = parts
        if isinstance(allowed, Range):
            check_number(key, value, allowed, whole=kind is int)
        elif callable(allowed):
            allowed(key, value)
        else:
            check_choice(key, value, allowed)
    elif get_origin(annotation) in (Union, UnionType):
        # The first kind has the range. The others, such as None, stand for themselves.
        if not isinstance(value, tuple(part for part in parts[1:] if isinstance(part, type))):
            _check_value(key, value, parts[0])
    elif parts and isinstance(value, list | tuple):
        for item in value:
            _check_value(key, item, parts[0])


def suggest(wrong: str, choices: Collection[str]) -> str:
    """A sentence or two with the nearest choice, and all of them."""
    return f"{did_you_mean(wrong, choices)} The choices are: {', '.join(choices)}.".lstrip()


def did_you_mean(wrong: str, choices: Collection[str]) -> str:
    """A question with the choice that is spelt most alike, or that starts so. Empty if there is none."""
    folded = {choice.casefold(): choice for choice in choices}
    wrong = wrong.casefold()
    nearest = difflib.get_close_matches(wrong, folded, n=1) or [
        name for name in folded if wrong and name.startswith(wrong)
    ]
    return f"Did you mean {folded[nearest[0]]}?" if nearest else ""


def nearest_name(wrong: object, names: Iterable[str]) -> str:
    """The name that is spelt most alike, however little. Empty if there are none."""
    return "".join(difflib.get_close_matches(str(wrong), names, n=1, cutoff=0))
