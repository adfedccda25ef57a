"""Notice the calls of batch norm that take their statistics from the batch.

Weight standardisation, as in NFNet, also calls `F.batch_norm` in training mode, but on a weight. To tell the
two apart, the mode follows what is computed from the model's own tensors alone. All else counts as data.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from maml.ops.norm.calls import BATCH_NORMS, BatchNormCall
from maml.torch_private import Mode, tensor_tables
from maml.trees import map_tensors, tensors_of

# These read only the dtype, device or shape of their second argument.
_LIKE_SECOND = ("to", "type_as", "view_as", "reshape_as", "expand_as")
# These may bring in data that is not yet a tensor.
_CONVERSIONS = ("tensor", "as_tensor", "asarray", "new_tensor")


def by_batch_statistics(func: Any, args: Any, kwargs: Any) -> BatchNormCall | None:
    """The call, if it is a batch norm that takes its input's own statistics."""
    call = BatchNormCall.parse(func, args, kwargs) if func in BATCH_NORMS else None
    return call if call is not None and call.training else None


class OnBatchStatistics(Mode):
    """Within this, `notify()` precedes each batch norm that takes statistics of data. It may raise."""

    def __init__(self, model: nn.Module, notify: Callable[[], object]) -> None:
        super().__init__()
        self._notify = notify
        tables = (table for module in model.modules() for table in (*tensor_tables(module), vars(module)))
        # By id, each tensor that holds no data, with the ids of the tensors whose memory it may share.
        self._known = {
            id(t): (t, {id(t)}) for table in tables for t in table.values() if isinstance(t, Tensor)
        }

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if is_dynamo_compiling():  # The compiler traces this method, and must find stock PyTorch.
            return func(*args, **kwargs)
        if (call := by_batch_statistics(func, args, kwargs)) and id(call.input) not in self._known:
            self._notify()
        result = func(*args, **kwargs)
        if not (args and isinstance(args[0], Tensor)) or id(args[0]) in self._known or "out" in kwargs:
            self._follow(getattr(func, "__name__", ""), args, kwargs, result)
        return result

    def _follow(self, name: str, args: Any, kwargs: Any, result: Any) -> None:
        inputs = tensors_of(args[:1] if name in _LIKE_SECOND else (args, kwargs))
        if name not in _CONVERSIONS and all(id(t) in self._known for t in inputs):
            sources = set[int]().union(*(self._known[id(t)][1] for t in inputs))
            map_tensors(lambda t: self._known.setdefault(id(t), (t, sources | {id(t)})), result)
        elif written := self._known.get(id(args[0] if result is None and args else result)):
            # Data was written in place, so it may be in any view of that tensor too.
            self._known = {key: entry for key, entry in self._known.items() if not entry[1] & written[1]}
