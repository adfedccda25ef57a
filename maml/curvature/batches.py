"""One batch, a list of them or a loader, as data that can be read many times and weighted by size."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import fields, is_dataclass
from numbers import Real
from types import NoneType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence
from torch.utils.data import Dataset, IterableDataset

from maml.errors import UserError
from maml.functional.objective import Loss, Objective
from maml.trees import map_tensors, tensors_of, tree_map

BatchSize = Callable[[Any], float]
Shapes = list[torch.Size]

_HELD_BYTES = 2**30
_BYTES_PER_OBJECT = 2**10


class Batches:
    def __init__(self, given: Any, loss_fn: Loss, batch_size: BatchSize | None) -> None:
        if batch_size is not None and not callable(batch_size):
            raise UserError("batch_size must be a function of a batch, such as lambda batch: len(batch[0]).")
        self._pairs, self._batch_size = not isinstance(loss_fn, Objective), batch_size
        self.source = _iterable(given, self._pairs)
        self.listed = isinstance(self.source, (list, tuple))

    def size(self, batch: Any) -> float:
        if self._batch_size is not None:
            size: Any = self._batch_size(batch)
            size = size.item() if isinstance(size, Tensor) and size.numel() == 1 else size
            if not isinstance(size, Real) or not 0 <= float(size) < float("inf"):
                raise UserError(f"batch_size must return a number, 0 or more, not {size!r}.")
            return float(size)
        return _commonest_length(self.shapes(batch))

    def shapes(self, batch: Any) -> Shapes:
        """The shapes that tell a batch's size: the targets' if possible, as inputs may have time first."""
        if isinstance(batch, (Real, str, NoneType)) or (isinstance(batch, Tensor) and not batch.ndim):
            return [torch.Size([1])]  # One sample, or its index.
        pair = self._pairs and _is_pair(batch)
        targets = [t.shape for t in tensors_in(batch[1]) if t.ndim] if pair else []
        return targets or [t.shape for t in tensors_in(batch) if t.ndim]

    def require_clear_sizes(self, seen: list[Shapes], model: nn.Module) -> None:
        """Refuse to guess where a wrong guess would change the weights of the batches."""
        if self._batch_size is None and len(seen) > 1 and not all(seen):
            raise UserError(
                "It is unclear how many samples a batch holds, as it shows no tensor with an axis. Pass a "
                "function that counts them, as in batch_size=lambda batch: len(batch[1]) for a pair of lists."
            )
        if self._batch_size is not None or all(shapes == seen[0] for shapes in seen):
            return
        if _unclear(seen, any(getattr(module, "batch_first", True) is False for module in model.modules())):
            other = next(shapes for shapes in seen if shapes != seen[0])
            raise UserError(
                f"It is unclear how many samples a batch holds: one has shapes {[*map(tuple, seen[0])]} and "
                f"another {[*map(tuple, other)]}. Pass a function that says, as in "
                "batch_size=lambda batch: batch[0].shape[1]."
            )

    def generators(self) -> list[torch.Generator]:
        """The loader's own random generators, which reading it would advance."""
        owners = (self.source, getattr(self.source, "sampler", None))
        return [g for owner in owners if isinstance(g := getattr(owner, "generator", None), torch.Generator)]


def tensors_in(value: Any) -> Iterator[Tensor]:
    """Like `tensors_of`, but it also opens dataclasses, and gives only the data of a packed sequence."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, PackedSequence):
        yield value.data
    elif isinstance(value, (Mapping, list, tuple)):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(part)
    elif is_dataclass(value) and not isinstance(value, type):
        yield from tensors_in([getattr(value, field.name) for field in fields(value)])
    else:
        yield from tensors_of(value)


def own_copy(batch: Any, device: torch.device | None) -> Any:
    """A copy on `device`, as a layer may write to its input and a loader may reuse its buffers."""
    batch = map_tensors(lambda tensor: tensor.detach().clone(), batch)
    # A batch that is partly on the device was placed on purpose: sequence lengths must stay on the host.
    if device is None or any(tensor.device == device for tensor in tensors_in(batch)):
        return batch

    def movable(node: Any) -> bool:  # A packed sequence keeps its batch sizes on the host.
        return isinstance(node, (Tensor, PackedSequence))

    return tree_map(lambda leaf: leaf.to(device) if movable(leaf) else leaf, batch, is_leaf=movable)


def _commonest_length(shapes: Shapes) -> int:
    return Counter(shape[0] for shape in shapes).most_common(1)[0][0] if shapes else 1


def _unclear(seen: list[Shapes], time_first: bool) -> bool:
    """Whether an axis other than the chosen one could as well be that of the samples."""
    if any(len(shapes) != len(seen[0]) for shapes in seen):
        return False
    chosen = tuple(map(_commonest_length, seen))
    # One tensor's shapes, batch by batch.
    tensors = list(zip(*seen, strict=True))
    votes = Counter(tuple(shape[0] for shape in shapes) for shapes in tensors)
    for lengths, count in votes.items():
        if lengths != chosen and (len(set(lengths)) > 1 or (len(set(chosen)) > 1 and count >= votes[chosen])):
            return True
    if not time_first or not all(len(shape) > 1 for shapes in seen for shape in shapes):
        return time_first and len(votes) > 1
    return len(set(chosen)) == 1 and any(len({shape[1] for shape in shapes}) > 1 for shapes in tensors)


def _iterable(given: Any, pairs: bool) -> Iterable[Any]:
    if isinstance(given, Dataset) and not isinstance(given, IterableDataset):
        raise UserError("A Dataset holds samples, not batches. Pass DataLoader(dataset, batch_size=...).")
    if isinstance(given, Iterator):
        return _held(given)
    if isinstance(given, (list, tuple)):
        return [given] if _is_one_batch(given, pairs) else given
    return [given] if isinstance(given, (Tensor, Mapping, str)) or not isinstance(given, Iterable) else given


def _is_one_batch(given: list[Any] | tuple[Any, ...], pairs: bool) -> bool:
    if not given:
        return False
    alike = len({tuple((t.dtype, t.ndim) for t in tensors_in(part)) for part in given}) == 1
    if pairs:
        return len(given) == 2 and not (all(map(_is_pair, given)) and (alike or isinstance(given, list)))
    if isinstance(given, list):  # A loader gives [x, y].
        shapes = [part.shape for part in given if isinstance(part, Tensor)]
        two_kinds = len(given) == len(set(shapes)) == 2 and shapes[0][:1] == shapes[1][:1]
        return bool(shapes) and (two_kinds or not alike)
    return not (alike and all(isinstance(part, (Mapping, list, tuple)) for part in given))


def _is_pair(value: Any) -> bool:
    return isinstance(value, (list, tuple)) and len(value) == 2


def _held(iterator: Iterator[Any]) -> list[Any]:
    held, total = [], 0
    for batch in iterator:
        total += _BYTES_PER_OBJECT + sum(t.numel() * t.element_size() for t in tensors_in(batch))
        if total > _HELD_BYTES:
            raise UserError(
                "The batches come from an iterator, which can be read only once, and they are too many to "
                "hold. Pass the DataLoader itself or a list, or take a few with itertools.islice."
            )
        held.append(own_copy(batch, None))
    return held
