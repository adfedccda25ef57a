"""When memory runs out, name the keys that set the size: those that the schema declares with a ``Size``."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields, is_dataclass
from typing import Any, get_args

from maml.kernels.refusals import is_out_of_memory
from maml.validation import Size, declared

_NOTE = "There is not enough memory. These keys set how much is needed: "


@contextmanager
def naming_sizes(*settings: Any) -> Iterator[None]:
    """``settings`` are a config, or a command's options. The error goes on as it is, with a note."""
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):
            error.add_note(_NOTE + ", ".join(size for one in settings for size in _sizes(one)))
        raise


def explain_memory(error: BaseException) -> str | None:
    """What to tell a user of an error that ``naming_sizes`` has met. None for any other."""
    return next((note for note in getattr(error, "__notes__", ()) if note.startswith(_NOTE)), None)


def _sizes(settings: Any, prefix: str = "") -> Iterator[str]:
    kind: type = type(settings)
    for field in fields(settings):
        value = getattr(settings, field.name)
        if is_dataclass(value):
            yield from _sizes(value, f"{field.name}.")
        elif value is not None and _holds_size(declared(kind)[field.name]):
            yield f"{prefix}{field.name}={value}"


def _holds_size(annotation: Any) -> bool:
    return isinstance(annotation, Size) or any(map(_holds_size, get_args(annotation)))
