"""Checks of config values, with messages that name the key and what it accepts."""

import math
import re
from pathlib import Path

from maml.errors import UserError

_SIZE = re.compile(r"((?:\d+\.?\d*|\.\d+)(?:e[+-]?\d+)?)\s*(?:([kmgt])(i?))?b?")


def check_range(section: str, lowest: float, below: float = math.inf, /, **values: float) -> None:
    """Require ``lowest <= value < below`` of each value, which NaN and infinity fail."""
    for name, value in values.items():
        if not (isinstance(value, int | float) and lowest <= value < below):
            upper = "" if below == math.inf else f" and below {below}"
            raise UserError(f"{section}.{name} must be a number of at least {lowest}{upper}, not {value}.")


def as_path(value: str | None) -> Path | None:
    return None if value is None else Path(value).expanduser()


def read_bytes(key: str, value: object) -> float:
    """A number of bytes, or text such as ``2GB`` (powers of 1000) or ``512MiB`` (powers of 1024)."""
    if match := _SIZE.fullmatch(str(value).strip().lower()):
        number, prefix, binary = match.groups()
        size = float(number) * (1024 if binary else 1000) ** ("kmgt".index(prefix) + 1 if prefix else 0)
        if 1 <= size < math.inf:
            return size
    raise UserError(f"{key} must be a number of bytes, or a size such as 2GB or 512MiB, not {value!r}.")
