"""A value that must be one of a few, and the nearest one when it is not."""

import difflib
from collections.abc import Collection

from maml.errors import UserError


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


def check_choice(key: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise UserError(f"{key} cannot be {value!r}. {suggest(str(value), choices)}")
