"""The ``KEY=VALUE`` arguments of every command but ``train``. It needs no Hydra."""

import os
from collections.abc import Sequence
from dataclasses import MISSING, fields
from pathlib import Path
from types import NoneType
from typing import Any, TypeVar, get_args, get_type_hints

from maml.errors import UserError
from maml.validation import check_fields, suggest

T = TypeVar("T")
_KIND_WORDS = {int: "a whole number", float: "a number", bool: "true or false"}


def as_path(value: str) -> Path:
    """As in a shell, a ``~name`` that is nobody's home is an ordinary name."""
    expanded = os.path.expanduser(value)
    return Path(expanded).absolute() if expanded.startswith("~") else Path(expanded)


def key_of(argument: str) -> str:
    """Without the plus signs by which Hydra adds a key."""
    return argument.lstrip("+").partition("=")[0]


def read_arguments(options: type[T], arguments: Sequence[str]) -> T:
    """Fill the dataclass ``options``. Paths and text are taken as the shell passes them."""
    known = {field.name: field for field in fields(options)}  # type: ignore[arg-type]
    values = {}
    for argument in arguments:
        key, equals, text = argument.lstrip("+").partition("=")
        if not equals:
            raise UserError(f"Cannot read {argument!r}. Write KEY=VALUE; the keys are {', '.join(known)}.")
        if key not in known:
            raise UserError(f"There is no key {key}. {suggest(key, known)}")
        values[key] = _convert(key, text, get_type_hints(options)[key])
    if missing := [name for name, field in known.items() if name not in values and field.default is MISSING]:
        raise UserError(f"Give {' and '.join(f'{name}=PATH' for name in missing)}. --help says more.")
    filled = options(**values)
    check_fields(filled)
    return filled


def _convert(key: str, text: str, annotation: Any) -> Any:
    kind, *others = get_args(annotation) or (annotation,)
    if text == "null" and NoneType in others:
        return None
    if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":  # Hydra's quotes.
        text = text[1:-1]
    if not text:
        raise UserError(f"{key}= has no value.")
    try:
        if kind is bool:
            return {"true": True, "false": False}[text.lower()]
        return as_path(text) if kind is Path else kind(text)
    except (KeyError, ValueError):
        raise UserError(f"{key} must be {_KIND_WORDS[kind]}, not {text!r}.") from None
