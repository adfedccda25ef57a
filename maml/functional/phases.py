"""Names for the parts of a step, in a profiler's trace."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

from torch.profiler import record_function

# `record_function` is two operator calls even when no profiler listens.
_wanted = ContextVar("phases_wanted", default=False)
_UNNAMED = nullcontext()


def phase(name: str) -> AbstractContextManager[Any]:
    return record_function(name) if _wanted.get() else _UNNAMED


@contextmanager
def naming_phases() -> Iterator[None]:
    token = _wanted.set(True)
    try:
        yield
    finally:
        _wanted.reset(token)
