"""Remember which tensors some modules hold as a checkpoint starts, and hand them back for its recomputation.

Users swap weights in many ways: `functional_call`, writing to `_parameters`, plain attributes. All of
them show in the modules' tables. Only what has changed since is touched, and only for the recomputation.
"""

import gc
import weakref
from collections.abc import Callable, Iterable
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn

from maml import torch_private
from maml.state.edits import ABSENT, Edit, T, read, with_edits
from maml.state.turns import Turn

# These limits keep the search for a block's modules out of any data set that it refers to.
_MOST_STEPS, _MOST_ITEMS = 5, 256


def modules_behind(starts: Iterable[Any]) -> list[nn.Module]:
    """The modules that these functions and values refer to, with all their submodules."""
    found: set[nn.Module] = set()
    for module in objects_behind(starts, nn.Module):
        list(module.named_modules(found))  # This fills `found`.
    return [module for module in found if not torch_private.is_sharded(module)]


def objects_behind(starts: Iterable[Any], kind: type[T]) -> list[T]:
    """The objects of this kind that are a few references away from `starts`, with no module on the way."""
    found, level, seen = [], list(starts), set[int]()
    for _ in range(_MOST_STEPS):
        fresh = {id(value): value for value in level if id(value) not in seen}
        seen.update(fresh)
        level = []
        for value in fresh.values():
            if isinstance(value, kind):
                found.append(value)
            else:
                level += _references(value)
    return found


def _references(value: Any) -> Iterable[Any]:
    if isinstance(value, (Tensor, nn.Module, type, ModuleType)):
        return ()
    if isinstance(value, MethodType):
        return [value.__self__] if isinstance(value.__self__, nn.Module) else [value.__self__, value.__func__]
    if isinstance(value, partial):
        return value.func, *value.args, *value.keywords.values()
    if isinstance(value, FunctionType):
        named = [value.__globals__.get(name) for name in value.__code__.co_names]
        return *named, *gc.get_referents(*value.__closure__ or ()), *(value.__defaults__ or ())
    if isinstance(value, (list, tuple, dict)):
        return () if len(value) > _MOST_ITEMS else value.values() if isinstance(value, dict) else value
    return vars(value).values() if type(value).__dictoffset__ else ()


class HeldWeights:
    """One module's weights and mode, as a checkpoint in the user's own loop starts.

    A `ModuleState` would rewind the user's other attributes too, and keep the activations in them alive.
    """

    def __init__(self, module: nn.Module) -> None:
        self.module, self._training = module, module.training
        self._parameters, self._buffers = (dict(t.items()) for t in torch_private.tensor_tables(module))
        self._lists = torch_private.rnn_lists(module)
        self._sources = [(source, source.copy()) for source in torch_private.higher_weights(module)]
        self._plain = {key: _weakly(v) for key, v in vars(module).items() if isinstance(v, Tensor)}
        # Batch and spectral norm write vectors as they train. Larger buffers are masks and tables.
        buffers = self._buffers.values() if module.training else ()
        self._values = {id(b): b.detach().clone() for b in buffers if _is_plain_vector(b)}

    def swapped(self) -> bool:
        """Whether the module's parameters are other tensors by now."""
        if self._sources:  # A module of `higher` holds nothing but fast weights.
            return True
        now = dict(torch_private.tensor_tables(self.module)[0].items())
        return any(now.get(key) is not value for key, value in self._parameters.items()) or any(
            key in now for key in self._plain
        )

    def edits(self, fresh: dict[int, Tensor]) -> list[Edit]:
        """The edits that put the weights back. Buffers get throwaway copies, shared by id through `fresh`."""
        attributes = dict.fromkeys((*self._parameters, *self._buffers), ABSENT)
        attributes |= {key: value for key, held in self._plain.items() if (value := held()) is not None}
        attributes |= {key: value.copy() for key, value in self._lists.items()}
        if self.module.training != self._training:
            attributes["training"] = self._training
        fresh |= {key: value.clone() for key, value in self._values.items() if key not in fresh}
        buffers = {key: fresh.get(id(buffer), buffer) for key, buffer in self._buffers.items()}
        tables = vars(self.module), *torch_private.tensor_tables(self.module)
        return [(source, slice(None), contents) for source, contents in self._sources] + [
            (table, key, value)
            for table, contents in zip(tables, (attributes, self._parameters, buffers), strict=True)
            for key, value in contents.items()
            if read(table, key) is not value
        ]


def with_held_weights(held: list[HeldWeights], thread: int, fn: Callable[[], T]) -> T:
    """Call `fn` while the modules hold these weights again. `thread` ran the forward pass."""
    fresh: dict[int, Tensor] = {}
    with Turn([weights.module for weights in held], thread):
        return with_edits([edit for weights in held for edit in weights.edits(fresh)], fn)


def _is_plain_vector(buffer: Tensor | None) -> bool:
    return not (buffer is None or nn.parameter.is_lazy(buffer) or buffer.requires_grad or buffer.ndim > 1)


def _weakly(tensor: Tensor) -> Callable[[], Tensor | None]:
    """A reference to a plain tensor attribute, which lasts only while some graph uses the tensor.

    It may be a fast weight, or the last step's activation, which would keep every earlier step alive.
    """
    if tensor.grad_fn is None or torch_private.transforms_active():
        return lambda: tensor
    stand_ins = tensor.grad_fn.metadata.setdefault("maml stand-ins", {})  # type: ignore[attr-defined]
    if tensor.output_nr not in stand_ins:
        stand_ins[tensor.output_nr] = tensor.detach().requires_grad_()
    itself, stand_in = weakref.ref(tensor), weakref.ref(stand_ins[tensor.output_nr])
    return lambda: stand_in() if itself() is None else itself()
