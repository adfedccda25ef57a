"""Remember which tensors some modules hold as a checkpoint starts, and hand them back for its recomputation.

Users swap weights in many ways: `functional_call`, writing to `_parameters`, plain attributes. All of
them show in the modules' tables. Only what has changed since is touched, and only for the recomputation.
"""

import gc
import weakref
from collections.abc import Callable, Iterable
from functools import partial
from itertools import chain
from types import FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn

from maml import torch_private
from maml.state.edits import ABSENT, MODE, Edit, T, read
from maml.state.module_state import ModuleState, buffer_values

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


class HeldWeights(ModuleState):
    """A record of only the modules' weights and modes, as a checkpoint in the user's own loop starts.

    A whole record would rewind the user's other attributes too, and keep the activations in them alive.
    """

    def __init__(self, modules: list[nn.Module]) -> None:
        super().__init__(())
        self._modules = modules
        # The tables are looked up again later, as a user may give a module new ones.
        self._held = [[dict(table.items()) for table in torch_private.tensor_tables(m)] for m in modules]
        self._copies = {id(buffer): value for _, _, buffer, value in buffer_values(modules, _copy_if_written)}
        self._modes: list[Edit] = [(module, MODE, module.training) for module in modules]
        self._lists: list[Edit] = []
        self._plain: list[tuple[nn.Module, str, Callable[[], Tensor | None]]] = []
        for module in modules:
            own = vars(module)
            self._lists += [(own, *entry) for entry in torch_private.rnn_lists(module).items()]
            self._lists += [(held, slice(None), held.copy()) for held in torch_private.higher_weights(module)]
            self._plain += [(module, key, _weakly(v)) for key, v in own.items() if isinstance(v, Tensor)]

    def swapped(self) -> bool:
        """Whether the parameters are other tensors by now. A module of `higher` has only fast weights."""
        return (
            any(isinstance(key, slice) for _, key, _ in self._lists)
            or any(read(table, key) is not value for table, key, value in self._entries(0))
            or any(key in torch_private.tensor_tables(module)[0] for module, key, _ in self._plain)
        )

    def reversals(self) -> list[Edit]:
        tables = zip(self._modules, self._held, strict=True)
        shadows = [(vars(module), key, ABSENT) for module, held in tables for key in chain(*held)]
        plain = [(vars(module), key, t) for module, key, held in self._plain if (t := held()) is not None]
        edits = self._entries(0) + self._entries(1) + self._modes + shadows + plain
        changed = [e for e in {(id(e[0]), e[1]): e for e in edits}.values() if read(*e[:2]) is not e[2]]
        return changed + [(table, key, weights.copy()) for table, key, weights in self._lists]

    def _buffer_values(self) -> list[tuple[Any, str, Tensor, Tensor]]:
        return [
            (*entry, self._copies[id(entry[2])]) for entry in self._entries(1) if id(entry[2]) in self._copies
        ]

    def _entries(self, kind: int) -> list[Edit]:
        """The parameters (0) or the buffers (1) that were held, in the tables that the modules have now."""
        return [
            (torch_private.tensor_tables(module)[kind], *entry)
            for module, held in zip(self._modules, self._held, strict=True)
            for entry in held[kind].items()
        ]


def _copy_if_written(module: nn.Module, buffer: Tensor) -> Tensor | None:
    """Batch and spectral norm write vectors as they train. Larger buffers are masks and tables."""
    is_left = not module.training or nn.parameter.is_lazy(buffer) or buffer.requires_grad or buffer.ndim > 1
    return None if is_left else buffer.detach().clone()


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
