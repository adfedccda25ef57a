"""The errors and warnings that users can catch or filter by class, and helpers for their messages."""

from collections.abc import Sequence


class UserError(ValueError):
    """Raised for bad input, or for a request that the library cannot meet.

    The message names the cause and the fix. The commands show it without a traceback.
    """


class PolicyWarning(UserWarning):
    """Warns that the library did something that you may not expect, and says why.

    For example, a kernel refused a call, tasks could not be batched, or a second derivative lacks a term.
    """


class KernelError(RuntimeError):
    """Raised when no kernel that the policy may try can run a convolution.

    The message gives the shape and each kernel's answer. If a kernel lacked memory, the error is also a
    `torch.OutOfMemoryError`.
    """


class NotBatchable(Exception):
    """The model does something that only works one task at a time. The library catches this itself."""


class Stopped(KeyboardInterrupt):
    """A signal ended a run, which saved itself first. No ``except Exception`` swallows it."""

    def __init__(self, signal: int) -> None:
        super().__init__(signal)
        self.signal = signal


def one_line(error: BaseException) -> str:
    """The error's text without its line breaks, to be quoted in a report or a message."""
    return " ".join(str(error).split())


def first_sentence(error: BaseException) -> str:
    """The cause alone, without the advice that PyTorch's errors go on to give."""
    return one_line(error).split(". ")[0]


def some_of(names: Sequence[str], most: int = 10, separator: str | None = None) -> str:
    """The first few names and a count of the rest: on indented lines, or on one line with `separator`."""
    rest = [f"and {len(names) - most:,} more"] if len(names) > most else []
    lines = "\n".join(f"  {line}" for line in [*names[:most], *rest])
    text = lines if separator is None else " ".join([separator.join(names[:most]), *rest])
    return text.encode(errors="replace").decode()  # A name that is not valid UTF-8 could not be printed.
