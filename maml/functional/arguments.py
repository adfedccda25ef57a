"""Checks of the numbers and names that users pass to the library's functions."""

from collections.abc import Iterable
from difflib import get_close_matches
from numbers import Integral, Real
from typing import Any

from maml.errors import UserError


def is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def whole_number(name: str, value: Any, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise UserError(f"{name} must be a whole number, {least} or more, not {value!r}.")
    return int(value)


def nearest_name(wrong: object, names: Iterable[str]) -> str:
    """The name that is spelt most alike, however little. Empty if there are none."""
    return "".join(get_close_matches(str(wrong), names, n=1, cutoff=0))
