"""Temporary changes to a module's attributes, parameters, buffers and containers.

Ctrl-C can strike between any two instructions, also inside a `finally` or an `__exit__`. So a change is not
undone by a context manager, but by `undoing`, whose undo can be repeated.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any, TypeVar

from torch import Tensor, nn

from maml.trees import tree_map

T = TypeVar("T")
# A table, such as a module's attributes or parameters, one of its keys, and the value to put there.
Edit = tuple[Any, Any, Any]
# The value of an edit that removes its key.
ABSENT: Any = object()
# The key of an edit that replaces all the contents of a dict, list, set or deque.
WHOLE: Any = object()


class _Attribute(str):
    """The key of an edit that is made with `setattr`. Its table is the object itself."""


CLASS, MODE = _Attribute("__class__"), _Attribute("training")


def undoing(undo: Callable[[], None], fn: Callable[[], T]) -> T:
    """Call `fn`, and then `undo`, which must do no harm if it runs twice or before `fn` has done anything."""
    try:
        try:
            return fn()
        finally:
            undo()
    except BaseException:  # This may have come from inside the `finally`.
        retry_undo(undo)
        raise


def retry_undo(undo: Callable[[], None]) -> None:
    """Call `undo` until no Ctrl-C cuts it short."""
    while True:
        with suppress(KeyboardInterrupt):
            return undo()


def with_edits(edits: Sequence[Edit], fn: Callable[[], T]) -> T:
    """Call `fn` with `edits` in place. Whatever else it changes stays changed."""
    if not edits:
        return fn()
    before = inverse(edits)

    def edited() -> T:
        write(edits)
        return fn()

    return undoing(lambda: write(before), edited)


def eval_edits(modules: Iterable[nn.Module]) -> list[Edit]:
    """The edits that put these modules in eval mode. A scripted module keeps its mode outside `vars`."""
    return [(vars(m), "training", False) if "training" in vars(m) else (m, MODE, False) for m in modules]


def inverse(edits: Sequence[Edit]) -> list[Edit]:
    """The edits that will undo `edits`, which have not been written yet."""
    return [(table, key, read(table, key)) for table, key, _ in reversed(edits)]


def read(table: Any, key: Any) -> Any:
    if key is WHOLE:
        return dict(table.items()) if hasattr(table, "items") else list(table)
    if type(key) is _Attribute:
        return getattr(table, key)
    # A scripted module's table has no `get`, and a list is edited by a slice.
    return table[key] if isinstance(table, list) or key in table else ABSENT


def write(edits: Iterable[Edit]) -> None:
    for table, key, value in edits:
        if key is WHOLE:
            _refill(table, value)
        elif type(key) is _Attribute:
            setattr(table, key, value)
        elif value is ABSENT:
            table.pop(key, None)
        else:
            table[key] = value


def _refill(table: Any, contents: Any) -> None:
    if not isinstance(contents, dict):
        table.clear()
        (table.update if isinstance(table, set) else table.extend)(contents)
        return
    # Another thread may be reading a module's attributes, so empty a dict only to restore its order.
    if isinstance(table, dict):
        for key in table.keys() - contents.keys():
            del table[key]
        if list(table) != list(contents):
            table.clear()
    for key, value in contents.items():
        table[key] = value


def values_of(contents: Any) -> Any:
    return contents.values() if isinstance(contents, dict) else contents


def has_plain_tensor(value: Any) -> bool:
    """Whether `value` is a tensor other than a parameter, or a tuple with one in it."""
    if isinstance(value, tuple):
        return any(map(has_plain_tensor, value))
    return isinstance(value, Tensor) and not isinstance(value, nn.Parameter)


def with_tensors(edit: Edit, fn: Callable[[Tensor], Tensor]) -> Edit:
    """The edit, with `fn` applied to the tensors that it writes, other than parameters."""
    table, key, value = edit
    return table, key, _with_tensors(fn, value, value if key is WHOLE else ABSENT)


def _with_tensors(fn: Callable[[Tensor], Tensor], tree: Any, contents: Any = ABSENT) -> Any:
    # No closure here may call itself: that is a reference cycle, and would keep the tensors' graphs alive.
    def is_leaf(item: Any) -> bool:  # A list or a dict within the tree has edits of its own.
        return not (item is contents or (isinstance(item, tuple) and has_plain_tensor(item)))

    def mapped(leaf: Any) -> Any:
        if not has_plain_tensor(leaf):
            return leaf
        if isinstance(leaf, Tensor):
            return fn(leaf)
        # A tuple with a constructor or attributes of its own, which `tree_map` leaves closed.
        rebuilt = tuple.__new__(type(leaf), _with_tensors(fn, tuple(leaf)))
        getattr(rebuilt, "__dict__", {}).update(getattr(leaf, "__dict__", {}))
        return rebuilt

    return tree_map(mapped, tree, is_leaf=is_leaf)
