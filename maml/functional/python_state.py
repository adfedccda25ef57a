"""What a pass stores outside parameters and buffers: counters, flags, lists, plain tensors and caches.

The user's model never keeps these changes. Each task keeps its own, as edits that hold in its later passes,
and so behaves as it would on a copy of the model. A trial pass keeps nothing, in the model or in the batch.
"""

# This saves evaluating the inner functions' annotations in every pass.
from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from maml import torch_private
from maml.state.edits import WHOLE, Edit, T, inverse, read, undoing, with_tensors, write
from maml.state.module_state import ModuleState
from maml.trees import tree_flatten

# The id of a table, and a key.
Place = tuple[int, Any]
# A tensor that a pass gets, its version then, its place, and the id of the tensor that it stands for.
_Lent = tuple[Tensor, int, Place, int]

# A plain tensor with more elements, such as a mask, is copied once for all passes, and again after a write.
_SMALL = 2**12
# The edits that the library has made in the pass that is running.
_own_edits: ContextVar[list[Edit]] = ContextVar("own_edits")


def write_for_pass(edits: list[Edit]) -> None:
    """Make edits that end with the running pass, and do not count as the model's state."""
    _own_edits.get([]).extend(edits)
    write(edits)


@dataclass
class PythonState:
    """The changes that passes have made to one set of modules. Forks share values, as no pass alters them."""

    #: By place: the edit, and what the user's model held there.
    _carried: dict[Place, tuple[Edit, Any]] = field(default_factory=dict)
    #: By the id of one of the model's plain tensors: the tensor, its version, and the tensor that passes get.
    _shared: dict[int, tuple[Tensor, int, Tensor]] = field(default_factory=dict)
    _cache: list[Any] = field(default_factory=list)
    #: Whether any pass has stored anything.
    changed: bool = False
    #: The numbers of the autograd nodes through which the last pass could read an earlier one's graph.
    entrances: range = range(0)

    def fork(self) -> PythonState:
        return PythonState(self._carried, self._shared, self._cache, self.changed)

    def edits(self) -> list[Edit]:
        """The changes, except where the user has since assigned another value, which takes precedence."""
        return [edit for edit, own in self._carried.values() if edit[1] is WHOLE or read(*edit[:2]) is own]

    def run(
        self,
        modules: Collection[nn.Module],
        others: Collection[Any],
        fn: Callable[[], T],
        edits: Sequence[Edit] = (),
        after: Callable[[T, list[Edit]], T] = lambda result, changes: result,
        skipped: Callable[[], Collection[Place]] = tuple,
    ) -> T:
        """Call `fn` with `edits` and this state in place. Then move its changes from the objects to here.

        `after` gets the result and the state's edits, while those still hold. `skipped` places are not kept.
        """
        carried, outer = self.edits(), _own_edits.get([])
        undo_edits, kept, reached = inverse([*edits, *carried]), list[Edit](), set[int]()
        to_restore: ModuleState | None = None

        def run_pass() -> T:
            nonlocal to_restore
            write([*edits, *carried])
            start = ModuleState(modules, others, cache=None if carried or others else self._cache)
            copies, lent = self._copy_tensors(start, carried, skipped)
            if copies:
                undo_edits[:0] = inverse(copies)
                write(copies)
                start = ModuleState(modules, others)
            to_restore, own = start, list[Edit]()
            _own_edits.set(own)
            result = fn()
            reversals = start.reversals()
            changes = start.changes(reversals)
            if copies or changes:
                skip = {*skipped(), *map(place_of, own)}
                stored = [edit for edit in changes if place_of(edit) not in skip]
                kept.extend(self._worth_keeping(copies, lent) + stored)
                self.changed = self.changed or bool(stored)
                reached.update(start.table_ids())
            result = after(result, carried + copies + changes)
            to_restore = start if reversals else None
            return result

        def undo() -> None:
            _own_edits.set(outer)
            if to_restore is not None:
                to_restore.restore()
            write(undo_edits)

        result = undoing(undo, run_pass)
        if kept:
            self._carried = {
                (id(table), key): ((table, key, value), None if key is WHOLE else read(table, key))
                for table, key, value in carried + kept
                if id(table) in reached
            }
        return result

    def _copy_tensors(
        self, start: ModuleState, carried: list[Edit], skipped: Callable[[], Collection[Place]]
    ) -> tuple[list[Edit], list[_Lent]]:
        """The edits that give a pass copies of the plain tensors, as it may write to them in place."""
        entries, self.entrances = start.plain_tensors(), range(0)
        if carried:  # A buffer that an earlier pass has registered needs a copy too.
            found = set(map(place_of, entries))
            entries += [e for e in carried if isinstance(e[2], Tensor) and place_of(e) not in found]
        if not entries:
            return [], []
        skip, first, made, lent = (
            skipped(),
            torch_private.next_node_number(),
            dict[int, Tensor](),
            list[_Lent](),
        )

        def copy(place: Place, tensor: Tensor) -> Tensor:
            if id(tensor) not in made:
                made[id(tensor)] = self._copy(tensor)
            lent.append((made[id(tensor)], version_of(made[id(tensor)]), place, id(tensor)))
            return made[id(tensor)]

        with torch.enable_grad():
            copies = [with_tensors(e, partial(copy, place_of(e))) for e in entries if place_of(e) not in skip]
        self.entrances = range(first, torch_private.next_node_number())
        return copies, lent

    def _copy(self, tensor: Tensor) -> Tensor:
        """Passes share the model's large tensors and those with a graph, which the first pass identifies."""
        if not self._carried and id(tensor) not in self._shared:
            if tensor.requires_grad:
                self._shared[id(tensor)] = tensor, -1, tensor
            elif tensor.numel() > _SMALL and not torch.is_inference_mode_enabled():
                self._shared[id(tensor)] = tensor, version_of(tensor), tensor.clone()
        _, writes, shared = self._shared.get(id(tensor), (tensor, None, tensor))
        return shared if writes is not None and writes in (-1, version_of(tensor)) else tensor.clone()

    def _worth_keeping(self, copies: list[Edit], lent: list[_Lent]) -> list[Edit]:
        """The unshared copies, even those that look unchanged: a write through `.data` bumps no version."""
        places = set()
        for tensor, writes, place, source in lent:
            if version_of(tensor) != writes:
                self.changed = True
                self._shared.pop(source, None)
            if source not in self._shared:
                places.add(place)
        return [edit for edit in copies if place_of(edit) in places]


def place_of(edit: Edit) -> Place:
    return id(edit[0]), edit[1]


def version_of(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else torch_private.version(tensor)


def without_trace(batch: Any, fn: Callable[[], T]) -> T:
    """Call `fn`, and take back what it stores in the batch's objects, such as a key/value cache."""
    objects = objects_in(batch)
    return PythonState().run((), objects, fn) if objects else fn()


def objects_in(batch: Any) -> list[Any]:
    """The objects in a batch, such as a key/value cache, which a copy of its tensors would still share."""
    if isinstance(batch, Tensor):
        return []
    if type(batch) in (tuple, list):  # PyTorch's general walk is slow.
        return [found for part in batch for found in objects_in(part)]
    leaves, _ = tree_flatten(batch)
    return [leaf for leaf in leaves if hasattr(leaf, "__dict__") and not isinstance(leaf, Tensor)]
