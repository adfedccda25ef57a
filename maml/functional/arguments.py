"""Checks of the numbers and names that users pass to the library's functions."""

from collections.abc import Iterable
from difflib import get_close_matches
from numbers import Real
from typing import Any


def is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def nearest_name(wrong: object, names: Iterable[str]) -> str:
    """The name that is spelt most alike, however little. Empty if there are none."""
    return "".join(get_close_matches(str(wrong), names, n=1, cutoff=0))
