"""What a pass stores outside parameters and buffers: counters, flags, lists, plain tensors and caches.

The user's model never keeps it. A task does, as edits that hold in each of its later passes, so that the
task sees what it would on a copy of the model. A trial keeps nothing, in the model or in the batch.
"""

# The inner functions are made anew for every pass, and their annotations would be too.
from __future__ import annotations

from collections.abc import Callable, Collection
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from maml import torch_private
from maml.policy.module_state import WHOLE, Edit, Snapshot, read, undoing, with_edits, with_tensors, write
from maml.trees import tree_flatten

T = TypeVar("T")
# The id of a table, and a key.
Place = tuple[int, Any]

# A larger plain tensor, such as a mask, is copied once for all passes, and again only after a write.
_SMALL = 2**12
# The edits that the library has made in the pass that is running.
_own_edits: ContextVar[list[Edit]] = ContextVar("own_edits")


def write_for_pass(edits: list[Edit]) -> None:
    """Make edits that end with the running pass, and do not count as the model's state."""
    _own_edits.get([]).extend(edits)
    write(edits)


@dataclass
class PythonState:
    """The changes that some passes have made. No pass alters the values here, so a fork is cheap."""

    #: By place: the edit, and what the user's model held there.
    _carried: dict[Place, tuple[Edit, Any]] = field(default_factory=dict)
    #: By the id of one of the model's plain tensors: the tensor, its count of writes, and what passes get.
    _shared: dict[int, tuple[Tensor, int, Tensor]] = field(default_factory=dict)
    #: Whether any pass has stored anything.
    changed: bool = False
    #: The numbers of the autograd nodes through which the last pass could read an earlier one's graph.
    entrances: range = range(0)

    def fork(self) -> PythonState:
        return PythonState(self._carried, self._shared, self.changed)

    def edits(self) -> list[Edit]:
        """What the user has assigned since, as between calls of an adapted model, comes first."""
        return [edit for edit, own in self._carried.values() if edit[1] is WHOLE or read(*edit[:2]) is own]

    def run(
        self,
        modules: Collection[nn.Module],
        others: Collection[Any],
        fn: Callable[[], T],
        after: Callable[[T, list[Edit]], T] = lambda result, edits: result,
        skipped: Callable[[], Collection[Place]] = tuple,
    ) -> T:
        """Call `fn` in this state, and then move its changes from `modules` and `others` to here.

        `after` gets the result and every edit, while those still hold. The `skipped` places are not kept.
        """
        carried = self.edits()
        kept: list[Edit] = []
        # Each copy that the pass gets, with its count of writes, its edit's place and its source's id.
        lent: list[tuple[Tensor, int, Place, int]] = []
        reached: set[int] = set()

        def lend() -> T:
            start, self.entrances = Snapshot(modules, others), range(0)
            entries = start.plain_tensors()
            if carried:  # A buffer that a pass has registered is in none of those.
                found = {(id(table), key) for table, key, _ in entries}
                entries += [e for e in carried if isinstance(e[2], Tensor) and (id(e[0]), e[1]) not in found]
            if entries:
                skip = skipped()
                entries = [entry for entry in entries if (id(entry[0]), entry[1]) not in skip]
            if not entries:
                return call(start, [])
            first, made = torch_private.next_node_number(), dict[int, Tensor]()
            with torch.enable_grad():
                copies = [with_tensors(e, partial(copy, (id(e[0]), e[1]), made)) for e in entries]
            self.entrances = range(first, torch_private.next_node_number())
            return with_edits(copies, lambda: call(Snapshot(modules, others), copies))

        def copy(place: Place, made: dict[int, Tensor], tensor: Tensor) -> Tensor:
            if id(tensor) not in made:
                made[id(tensor)] = self._copy(tensor)
            lent.append((made[id(tensor)], _writes(made[id(tensor)]), place, id(tensor)))
            return made[id(tensor)]

        def call(start: Snapshot, copies: list[Edit]) -> T:
            is_clean, outer = False, _own_edits.get([])
            own: list[Edit] = []

            def observed() -> T:
                nonlocal is_clean
                _own_edits.set(own)
                result, reversals = fn(), start.reversals()
                changes = start.changes(reversals) if reversals else []
                if copies or changes:
                    skip = {*skipped(), *((id(table), key) for table, key, _ in own)}
                    stored = [edit for edit in changes if (id(edit[0]), edit[1]) not in skip]
                    kept.extend(self._worth_keeping(copies, lent) + stored)
                    self.changed = self.changed or bool(stored)
                    reached.update(start.places())
                result = after(result, carried + copies + changes)
                is_clean = not reversals
                return result

            def undo() -> None:
                _own_edits.set(outer)
                if not is_clean:
                    start.restore()

            return undoing(undo, observed)

        result = with_edits(carried, lend) if carried else lend()
        if kept:
            self._carried = {
                (id(table), key): ((table, key, value), None if key is WHOLE else read(table, key))
                for table, key, value in carried + kept
                if id(table) in reached
            }
        return result

    def _copy(self, tensor: Tensor) -> Tensor:
        """A pass may write in place, so it gets copies. Only before the first change are all the user's."""
        if not self._carried and id(tensor) not in self._shared:
            if tensor.requires_grad:
                self._shared[id(tensor)] = tensor, -1, tensor
            elif tensor.numel() > _SMALL and not torch.is_inference_mode_enabled():
                self._shared[id(tensor)] = tensor, _writes(tensor), tensor.clone()
        _, writes, shared = self._shared.get(id(tensor), (tensor, None, tensor))
        return shared if writes is not None and writes in (-1, _writes(tensor)) else tensor.clone()

    def _worth_keeping(self, copies: list[Edit], lent: list[tuple[Tensor, int, Place, int]]) -> list[Edit]:
        """A copy that is not shared is always kept, since a write through `.data` is not counted."""
        places = set()
        for tensor, writes, place, source in lent:
            if _writes(tensor) != writes:
                self.changed = True
                self._shared.pop(source, None)
            if source not in self._shared:
                places.add(place)
        return [edit for edit in copies if (id(edit[0]), edit[1]) in places]


def _writes(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else torch_private.version(tensor)


def without_trace(batch: Any, fn: Callable[[], T]) -> T:
    """Call `fn`, and take back what it stores in the batch's objects, such as a key/value cache."""
    objects = objects_in(batch)
    return PythonState().run((), objects, fn) if objects else fn()


def objects_in(batch: Any) -> list[Any]:
    """What a batch holds besides tensors and constants. Copying its tensors does not copy these."""
    if isinstance(batch, Tensor):
        return []
    if type(batch) in (tuple, list):  # PyTorch's general walk is slow.
        return [found for part in batch for found in objects_in(part)]
    leaves, _ = tree_flatten(batch)
    return [leaf for leaf in leaves if hasattr(leaf, "__dict__") and not isinstance(leaf, Tensor)]
