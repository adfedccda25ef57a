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
    """Within this, `notice` is told of each call in this thread before it is made, and may raise."""

    def __init__(self, notice: Observer) -> None:
        super().__init__()
        self._notice = notice

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not is_dynamo_compiling():  # The compiler traces this method, and must find stock PyTorch.
            self._notice(func, args, kwargs)
        return func(*args, **kwargs)


def running_modules(until: str) -> list[nn.Module]:
    """The modules whose methods are running, innermost first, out to a frame of the Python module `until`."""
    frames = takewhile(lambda step: step[0].f_globals.get("__name__") != until, walk_stack(currentframe()))
    return [owner for frame, _ in frames if isinstance(owner := frame.f_locals.get("self"), nn.Module)]


def describe_layer(name: str, layer: nn.Module) -> str:
    return f"{name!r} ({type(layer).__name__})" if name else type(layer).__name__
