"""Listening to ATen's operators, and what the library's own code tells a listener.

`maml.compile` records a call as a list of operators. Code that looks at a tensor's values cannot be recorded,
so wherever the library does that, it says what it means through `guard_value`, `as_one_step` or `untraced`.
"""

import re
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.utils import _python_dispatch

from maml.torch_private.graph import nodes_behind
from maml.torch_private.modes import dispatch_modes, skipped_by_dynamo
from maml.torch_private.self_tests import answering, holds, leaf, private

T = TypeVar("T")

_C: Any = torch._C


class Listener(_python_dispatch.TorchDispatchMode):
    """Is handed each operator that runs within it, below autograd and `vmap`, also in a backward pass."""

    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Or the first operator would import PyTorch's compiler, which takes seconds.

    @skipped_by_dynamo
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with _C.DisableTorchFunction():
            return self.run(func, args, kwargs or {})

    def run(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """`operator` is ATen's, or a function that was given to `as_one_step`."""
        raise NotImplementedError

    def answered(self, flag: Tensor, value: bool, answer: bool) -> None:
        """Hears of each call of `guard_value`."""
        raise NotImplementedError


def _listens() -> bool:
    heard = []

    class Log(Listener):
        def run(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            heard.append(operator)
            return operator(*args, **kwargs)

    x = leaf().detach()
    with Log():
        x.neg_()
        listening = [is_listening()]
        with untraced():
            x.abs()
            listening.append(is_listening())
        as_one_step(torch.sin, x)
    write = facts_of(heard[0])
    hears = heard[1:] == [torch.sin] and listening == [True, False]
    return hears and write.writes == ((0, "self"),) and write.call(x) is x


def can_listen() -> bool:
    """If not, compiled functions run eagerly, and say so."""
    return holds(_listens)


def listener() -> Listener | None:
    """The one that hears the next operator first. Way out: none, and then `can_listen` says no."""
    try:
        depth = _C._len_torch_dispatch_stack()
        mode = _C._get_dispatch_stack_at(depth - 1) if depth else None
    except AttributeError:
        return None
    return mode if isinstance(mode, Listener) else None


def is_listening() -> bool:
    """Whether a listener would hear the next operator. Not so within an operator, or within `untraced`."""
    has_listener = any(issubclass(mode, Listener) for mode in dispatch_modes())
    return has_listener and not _C._dispatch_tls_is_dispatch_key_excluded(_C.DispatchKey.Python)


def untraced() -> AbstractContextManager[Any]:
    """For a trial or a check, which a replay does not repeat."""
    return nullcontext() if listener() is None else _python_dispatch._pop_mode_temporarily()


def as_one_step(function: Callable[..., T], *args: Any) -> T:
    """Call `function`, which a replay then calls too. It writes to no argument, and returns new tensors."""
    active = listener()
    if active is None:
        return function(*args)
    with untraced(), _C.DisableTorchFunction():
        return active.run(function, args, {})  # type: ignore[no-any-return]


def guard_value(flag: Tensor, value: bool = True) -> bool:
    """Whether `flag` has this value. A replay checks a yes again, and never a no.

    So the code for no must be right either way, and the code for yes may take a shortcut.
    """
    active = listener()
    if active is None:
        return bool(flag) is value
    with untraced():
        answer = bool(flag) is value
        active.answered(flag, value, answer)
    return answer


class Facts(NamedTuple):
    """What an operator's schema says."""

    name: str
    #: The names of its arguments, and the place and name of each that it writes to.
    arguments: tuple[str, ...]
    writes: tuple[tuple[int, str], ...]
    is_view: bool
    #: The operator without its Python wrapper.
    call: Callable[..., Any]


@cache
def facts_of(operator: Any) -> Facts:
    """For an operator of `torch.ops`. Way out: `can_listen`."""
    schema = operator._schema
    writes = tuple(
        (place, argument.name)
        for place, argument in enumerate(schema.arguments)
        if argument.alias_info is not None and argument.alias_info.is_write
    )
    names = tuple(argument.name for argument in schema.arguments)
    return Facts(
        schema.name, names, writes, operator.is_view or schema.name == "aten::_unsafe_view", operator._op
    )


def is_operator(function: Any) -> bool:
    return isinstance(function, torch._ops.OpOverload)


def is_control_flow(function: Any) -> bool:
    """Such as `torch.cond`, which takes functions."""
    return isinstance(function, torch._ops.HigherOrderOperator)


def generator_identity(generator: torch.Generator) -> int:
    """An operator may get a new Python object for the same generator. Way out: it is not replayed."""
    return int(getattr(generator, "_cdata", id(generator)))


def _skips_autograd() -> bool:
    x = leaf()
    with below_autograd():
        return not x.view(-1).requires_grad and x.add_(1)._version == 0


@private(_skips_autograd, torch.no_grad)
def below_autograd() -> AbstractContextManager[Any]:
    """Within this, operators record no graph, track no views and count no writes."""
    return _C._AutoDispatchBelowADInplaceOrView()  # type: ignore[no-any-return]


def _sees_freed_tensors() -> bool:
    loss = leaf().sin().sum()
    before = is_spent(loss)
    loss.backward()
    return is_spent(loss) and not before


@private(_sees_freed_tensors, answering(False))
def is_spent(tensor: Tensor) -> bool:
    """Whether a backward pass has freed part of the graph behind `tensor`."""
    for node in nodes_behind([tensor]):
        try:
            for name in dir(node):
                if name.startswith("_raw_saved_"):
                    getattr(node, name.removeprefix("_raw"), None)
        except RuntimeError:
            return True
    return False


def _counts_hooks() -> bool:
    x = leaf()
    before = hooks_of(x)
    x.register_hook(torch.neg)
    return not before and bool(hooks_of(x))


@private(_counts_hooks, answering(()))
def hooks_of(tensor: Tensor) -> tuple[Any, ...]:
    """The hooks on a tensor's gradient. Given none, a hook is fixed at tracing."""
    before, after = tensor._backward_hooks, tensor._post_accumulate_grad_hooks
    return (*(before or {}).values(), *(after or {}).values()) if before or after else ()


def _finds_global_hooks() -> bool:
    names = [name for name, _ in _global_hooks()]
    return "_global_forward_hooks" in names and "_global_optimizer_pre_hooks" in names


def _global_hooks() -> list[tuple[str, Any]]:
    homes = (sys.modules["torch.nn.modules.module"], sys.modules["torch.optim.optimizer"])
    return [(n, table) for home in homes for n, table in vars(home).items() if re.match("_global_.*hooks", n)]


@private(_finds_global_hooks, answering([]))
def global_hooks() -> list[Any]:
    """The tables of hooks for all modules and all optimisers. Given none, those are fixed at tracing."""
    return [table for _, table in _global_hooks()]


def has_cpp_compiler() -> bool:
    """Whether Inductor finds one. Way out: no."""
    try:
        from torch._inductor.cpp_builder import get_cpp_compiler

        return bool(get_cpp_compiler())
    except Exception:
        return False


def run_inductor(graph: torch.fx.GraphModule, inputs: list[Tensor], options: dict[str, Any]) -> Any:
    """`graph`, compiled or read from Inductor's cache. Way out: the error, and the caller keeps the graph."""
    from torch import _inductor

    # `_inductor.compile` has no shape environment, without which it passes the cache by.
    return _inductor.standalone_compile(
        graph, [*inputs], dynamic_shapes="from_example_inputs", options={"config_patches": options}
    )
