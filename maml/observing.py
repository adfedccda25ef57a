"""Look at the PyTorch calls that a block of code makes, without changing them."""

from collections.abc import Callable
from inspect import currentframe
from itertools import takewhile
from traceback import walk_stack
from typing import Any

from torch import nn
from torch.compiler import is_dynamo_compiling

from maml.torch_private import Mode

# Gets a function, its arguments and its keywords.
Observer = Callable[[Any, tuple[Any, ...], dict[str, Any]], None]


class observing(Mode):
    """Within this, `before` and `after` are told of each call in this thread. Either may raise."""

    def __init__(self, before: Observer | None = None, *, after: Observer | None = None) -> None:
        super().__init__()
        self._before, self._after = before, after

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if is_dynamo_compiling():  # The compiler traces this method, and must find stock PyTorch.
            return func(*args, **kwargs)
        if self._before is not None:
            self._before(func, args, kwargs)
        result = func(*args, **kwargs)
        if self._after is not None:
            self._after(func, args, kwargs)
        return result


def running_modules(until: str = "") -> list[nn.Module]:
    """The modules whose methods are running, innermost first, out to a frame of the Python module `until`."""
    frames = takewhile(lambda step: step[0].f_globals.get("__name__") != until, walk_stack(currentframe()))
    return [owner for frame, _ in frames if isinstance(owner := frame.f_locals.get("self"), nn.Module)]


def describe_layer(name: str, layer: nn.Module) -> str:
    return f"{name!r} ({type(layer).__name__})" if name else type(layer).__name__
