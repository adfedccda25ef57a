"""Follow the values that a user's autograd Function takes out of the graph, as `ctx.slope = x.cos()` does.

A gradient that is made from one has the right value, but its own derivative lacks a term.
"""

import re
from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from maml import torch_private

# Calls whose result has no slope in any argument, such as a mask or noise.
_FLAT = re.compile(
    r"new(_\w+)?|\w+_like|(sign|sgn|round|floor|ceil|trunc|fix|heaviside|[gl][te]|eq|ne|zero|fill)_?"
    r"|(bernoulli|uniform|normal|random|exponential)_?|floor_divide_?|__floordiv__"
)
# Calls that take only a dtype, device or shape from their other arguments.
_OF_THE_FIRST = re.compile(r"to|\w+_as_?")
# Each such value, with the number of the node after its Function's, and whether it required grad.
_detached = WeakIdKeyDictionary()


def note_call(func: Any, args: Any, kwargs: dict[str, Any], result: Any, owner: int) -> None:
    """Call this after each call in a Function's `forward` or `backward`."""
    results = list(_floats(result))
    name = getattr(func, "__name__", "")
    if not results or _FLAT.fullmatch(name):
        for tensor in results:
            _detached.pop(tensor, None)
        return
    sources = list(_floats(args[:1] if _OF_THE_FIRST.fullmatch(name) else (*args, *kwargs.values())))
    inherits = any(_is_detached(tensor, owner) for tensor in sources)
    in_graph = any(tensor.requires_grad for tensor in sources)
    for tensor in results:
        if inherits or (in_graph and not tensor.requires_grad):
            _detached[tensor] = owner, tensor.requires_grad


def _is_detached(tensor: Tensor, owner: int) -> bool:
    """A result of `forward` is so no longer, once autograd has put it into the graph."""
    return bool(_detached.get(tensor) == (owner, tensor.requires_grad))


def _floats(value: Any) -> Iterator[Tensor]:
    if isinstance(value, (tuple, list)):
        for item in value:
            yield from _floats(item)
    elif isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex()):
        yield torch_private.unwrapped(value)  # Under `vmap`, only that knows whether it requires grad.


def with_watched_context(function: Any) -> Any:
    """`function`, or a subclass whose `setup_context` is followed. Under `vmap`, no other mode sees that."""
    if function.__module__.startswith(("maml.", "torch.")) or set(torch_private.transform_kinds()) != {
        "Vmap"
    }:
        return function

    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        with _ContextWatch():
            function.setup_context(ctx, inputs, output)

    attributes = {"setup_context": staticmethod(setup_context), "__module__": function.__module__}
    return type(function)(function.__name__, (function,), attributes)


class _ContextWatch(torch_private.Mode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        note_call(func, args, kwargs or {}, result, torch_private.next_node_number())
        return result


class BackwardWatch(torch_private.Mode):
    """Active while the `backward` of `node` runs."""

    def __init__(self, node: Any) -> None:
        super().__init__()
        self._owner = torch_private.node_number(node) + 1

    def start(self, incoming: Any) -> None:
        self.__enter__()  # If the backward raises, autograd's engine puts the stack of modes back.

    def finish(self, results: Any) -> bool:
        """Whether one of the gradients was made from a detached value."""
        self.__exit__(None, None, None)
        return any(_is_detached(tensor, self._owner) for tensor in _floats(results))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        # A checkpoint's recomputation and a further Function's forward are no part of this backward.
        if not torch_private.maybe_checkpointing():
            note_call(func, args, kwargs or {}, result, self._owner)
        return result
