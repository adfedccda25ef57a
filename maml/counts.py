"""A value that must be a whole number. NumPy's integers are; True and 2.0 are not."""

from numbers import Integral
from typing import Any

from maml.errors import UserError


def is_count(value: object, least: int = 1) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= least


def check_count(name: str, value: Any, least: int = 1) -> int:
    """Returns it as a plain ``int``."""
    if not is_count(value, least):
        raise UserError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    return int(value)
