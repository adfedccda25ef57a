"""A value that must be one of a few, and the nearest one when it is not."""

import difflib
from collections.abc import Collection

from maml.errors import UserError


def suggest(wrong: str, choices: Collection[str]) -> str:
    """A sentence or two with the nearest choice, and all of them."""
    nearest = "".join(f"Did you mean {name}? " for name in difflib.get_close_matches(wrong, choices, n=1))
    return f"{nearest}The choices are: {', '.join(choices)}."


def check_choice(key: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise UserError(f"{key} cannot be {value!r}. {suggest(str(value), choices)}")
