"""A value that must be a whole number. NumPy's integers are; True and 2.0 are not."""

from numbers import Integral

from maml.errors import UserError


def is_count(value: object, least: int = 1) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= least


def check_count(name: str, value: object, least: int = 1) -> None:
    if not is_count(value, least):
        raise UserError(f"{name} must be a whole number of at least {least}, not {value!r}.")
