"""Checks of config values, with messages that name the key and what it accepts."""

import math
import os
import re
from pathlib import Path
from typing import overload

from maml.errors import UserError

KIND_WORDS = {int: "a whole number", float: "a number", bool: "true or false"}

_SIZE = re.compile(r"((?:\d+\.?\d*|\.\d+)(?:e[+-]?\d+)?)\s*(?:([kmgt])(i?))?b?")
# PyTorch refuses a factor beyond float32's 3.4e38, and Adam's first step multiplies the rate.
_LARGEST = 1e35


def check_range(section: str, lowest: float, below: float = math.inf, /, **values: float) -> None:
    """Require ``lowest <= value < below`` of each value, which NaN and infinity fail."""
    for name, value in values.items():
        if not (isinstance(value, int | float) and lowest <= value < below):
            upper = "" if below == math.inf else f" and below {below}"
            raise UserError(f"{section}.{name} must be a number of at least {lowest}{upper}, not {value}.")
        if value > _LARGEST:
            raise UserError(f"{section}.{name} must be a number of at most {_LARGEST}, not {value}.")


def check_positive(section: str, /, **values: float | None) -> None:
    """Require each value that is set to be above 0, and finite."""
    for name, value in values.items():
        if value is not None:
            if not value > 0:
                raise UserError(f"{section}.{name} must be a number above 0, not {value}.")
            check_range(section, 0, **{name: value})


@overload
def as_path(value: str) -> Path: ...
@overload
def as_path(value: None) -> None: ...
def as_path(value: str | None) -> Path | None:
    """As in a shell, a ``~name`` that is nobody's home is an ordinary name."""
    if value is None:
        return None
    expanded = os.path.expanduser(value)
    return Path(expanded).absolute() if expanded.startswith("~") else Path(expanded)


def read_bytes(key: str, value: object) -> float:
    """A number of bytes, or text such as ``2GB`` (powers of 1000) or ``512MiB`` (powers of 1024)."""
    if match := _SIZE.fullmatch(str(value).strip().lower()):
        number, prefix, binary = match.groups()
        size = float(number) * (1024 if binary else 1000) ** ("kmgt".index(prefix) + 1 if prefix else 0)
        if 1 <= size < math.inf:
            return size
    raise UserError(f"{key} must be a number of bytes, or a size such as 2GB or 512MiB, not {value!r}.")


def check_channels(channels: int) -> None:
    if channels not in (1, 3):
        raise UserError(f"data.channels must be 1 (grey) or 3 (colour), not {channels}.")
