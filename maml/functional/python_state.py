"""What a pass stores outside parameters and buffers: counters, flags, lists, plain tensors and caches.

The user's model never keeps these changes. Each task keeps its own, as edits that hold in its later passes,
and so behaves as it would on a copy of the model. A trial pass keeps nothing, in the model or in the batch.
"""

from collections.abc import Callable, Collection, Sequence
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

# A plain tensor with more elements, such as a mask, is copied once for all passes, and again after a write.
_SMALL = 2**12


@dataclass
class PythonState:
    """The changes that passes have made to one set of modules. Forks share values, as no pass alters them."""

    #: By place: the edit, and what the user's model held there.
    carried: dict[Place, tuple[Edit, Any]] = field(default_factory=dict)
    #: By the id of one of the model's plain tensors: the tensor, its version, and the tensor that passes get.
    shared: dict[int, tuple[Tensor, int, Tensor]] = field(default_factory=dict)
    cache: list[Any] = field(default_factory=list)
    #: Whether any pass has stored anything.
    changed: bool = False
    #: The numbers of the autograd nodes through which the last pass could read an earlier one's graph.
    entrances: range = range(0)

    def fork(self) -> "PythonState":
        return PythonState(self.carried, self.shared, self.cache, self.changed)

    def edits(self) -> list[Edit]:
        """The changes, except where the user has since assigned another value, which takes precedence."""
        return [edit for edit, own in self.carried.values() if edit[1] is WHOLE or read(*edit[:2]) is own]

    def copy_of(self, tensor: Tensor) -> Tensor:
        """Passes share the model's large tensors and those with a graph, which the first pass identifies."""
        if not self.carried and id(tensor) not in self.shared:
            if tensor.requires_grad:
                self.shared[id(tensor)] = tensor, -1, tensor
            elif tensor.numel() > _SMALL and not torch.is_inference_mode_enabled():
                self.shared[id(tensor)] = tensor, version_of(tensor), tensor.clone()
        _, writes, shared = self.shared.get(id(tensor), (tensor, None, tensor))
        return shared if writes is not None and writes in (-1, version_of(tensor)) else tensor.clone()


class Pass:
    """One call with `edits` and `state` in place, whose changes move from the objects to `state`.

    Nothing is kept of what it stores at the places of `edits` and `skipped`.
    """

    def __init__(
        self,
        state: PythonState,
        modules: Collection[nn.Module],
        others: Collection[Any] = (),
        edits: Sequence[Edit] = (),
        skipped: Sequence[Edit] = (),
    ) -> None:
        self.state, self._modules, self._others = state, modules, others
        self._edits, self._skipped, self._carried = edits, skipped, state.edits()
        self._undo = inverse([*edits, *self._carried])
        self._is_running = False
        self._kept: list[Edit] = []
        # For each plain tensor that the pass gets: the tensor, its version, its place, and its source's id.
        self._lent: list[tuple[Tensor, int, Place, int]] = []

    def run(self, fn: Callable[[], T]) -> T:
        def call() -> T:
            self.begin()
            result = fn()
            self.end()
            return result

        return undoing(self.undo, call)

    def begin(self) -> None:
        write([*self._edits, *self._carried])
        cache = None if self._carried or self._others else self.state.cache
        self._start = ModuleState(self._modules, self._others, cache=cache)
        self._copies = self._copy_tensors()
        if self._copies:
            self._undo[:0] = inverse(self._copies)
            write(self._copies)
            self._start = ModuleState(self._modules, self._others)
        self._is_running = True

    def end(self) -> list[Edit]:
        """Find what the call has stored. Returns the edits that stand for the state, which still hold."""
        reversals = self._start.reversals()
        self._undo[:0], self._is_running = reversals, False
        if not (reversals or self._copies):
            return self._carried
        changes = self._start.changes(reversals)
        stored = self._unless_skipped(changes)
        self.state.changed |= bool(stored)
        self._kept = self._copies_to_keep() + stored
        return self._carried + self._copies + changes

    def undo(self) -> None:
        """Take everything back, from any point on. It may be repeated, as `undoing` requires."""
        if self._is_running:
            self._start.restore()
            self._is_running = False
        write(self._undo)
        if self._kept:
            reached = self._start.table_ids()
            self.state.carried = {
                (id(table), key): ((table, key, value), None if key is WHOLE else read(table, key))
                for table, key, value in self._carried + self._kept
                if id(table) in reached
            }

    def _unless_skipped(self, edits: list[Edit]) -> list[Edit]:
        places = set(map(place_of, (*self._edits, *self._skipped)))
        return [edit for edit in edits if place_of(edit) not in places]

    def _copy_tensors(self) -> list[Edit]:
        """The edits that give the pass copies of the plain tensors, as it may write to them in place."""
        entries, self.state.entrances = self._start.plain_tensors(), range(0)
        if self._carried:  # A buffer that an earlier pass has registered needs a copy too.
            found = set(map(place_of, entries))
            entries += [e for e in self._carried if isinstance(e[2], Tensor) and place_of(e) not in found]
        if not entries:
            return []
        first, made = torch_private.next_node_number(), dict[int, Tensor]()

        def copy(place: Place, tensor: Tensor) -> Tensor:
            if id(tensor) not in made:
                made[id(tensor)] = self.state.copy_of(tensor)
            self._lent.append((made[id(tensor)], version_of(made[id(tensor)]), place, id(tensor)))
            return made[id(tensor)]

        with torch.enable_grad():
            copies = [with_tensors(e, partial(copy, place_of(e))) for e in self._unless_skipped(entries)]
        self.state.entrances = range(first, torch_private.next_node_number())
        return copies

    def _copies_to_keep(self) -> list[Edit]:
        """The unshared copies, even those that look unchanged: a write through `.data` bumps no version."""
        places = set()
        for tensor, writes, place, source in self._lent:
            if version_of(tensor) != writes:
                self.state.changed = True
                self.state.shared.pop(source, None)
            if source not in self.state.shared:
                places.add(place)
        return [edit for edit in self._copies if place_of(edit) in places]


def place_of(edit: Edit) -> Place:
    return id(edit[0]), edit[1]


def version_of(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else torch_private.version(tensor)


def without_trace(batch: Any, fn: Callable[[], T]) -> T:
    """Call `fn`, and take back what it stores in the batch's objects, such as a key/value cache."""
    objects = objects_in(batch)
    return Pass(PythonState(), (), objects).run(fn) if objects else fn()


def objects_in(batch: Any) -> list[Any]:
    """The objects in a batch, such as a key/value cache, which a copy of its tensors would still share."""
    leaves, _ = tree_flatten(batch)
    return [leaf for leaf in leaves if hasattr(leaf, "__dict__") and not isinstance(leaf, Tensor)]
