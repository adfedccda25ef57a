"""The dispatch mode under `maml.compile`, and the private state of PyTorch that a recording needs.

`maml.compile` records a call as a list of operators. Code that looks at a tensor's values cannot be recorded,
so wherever the library does that, it goes through `guard_value`, `as_one_step` or `untraced`.
"""

import re
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from operator import attrgetter
from types import FrameType
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.utils import _python_dispatch

from maml.torch_private.graph import nodes_behind
from maml.torch_private.modes import dispatch_modes, skipped_by_dynamo
from maml.torch_private.self_tests import answering, leaf, passes, private

T = TypeVar("T")

_C: Any = torch._C


class RecordingMode(_python_dispatch.TorchDispatchMode):
    """A dispatch mode that hands `run` each operator, below autograd and `vmap`, also in a backward pass."""

    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Or the first operator would import PyTorch's compiler, which takes seconds.

    @skipped_by_dynamo
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with _C.DisableTorchFunction():
            return self.run(func, args, kwargs or {})

    def run(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Call and record `operator`, which is ATen's or a function that was given to `as_one_step`."""
        raise NotImplementedError

    def add_guard(self, flag: Tensor, value: bool, answer: bool) -> None:
        """Record a call of `guard_value`, with the answer that it gave."""
        raise NotImplementedError


def _records() -> bool:
    seen = []

    class Log(RecordingMode):
        def run(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            seen.append(operator)
            return operator(*args, **kwargs)

    x = leaf().detach()
    with Log():
        x.neg_()
        active = [is_recording()]
        with untraced():
            x.abs()
            active.append(is_recording())
        as_one_step(torch.sin, x)
    sees = seen[1:] == [torch.sin] and active == [True, False]
    return sees and facts_of(seen[0]).writes == ((0, "self"),)


def can_record() -> bool:
    """Whether `RecordingMode` works on this PyTorch. If not, compiled functions run eagerly, and say so."""
    return passes(_records)


def recording_mode() -> RecordingMode | None:
    """The innermost dispatch mode, if it is a `RecordingMode`. Fallback: None, and `can_record` says no."""
    try:
        depth = _C._len_torch_dispatch_stack()
        mode = _C._get_dispatch_stack_at(depth - 1) if depth else None
    except AttributeError:
        return None
    return mode if isinstance(mode, RecordingMode) else None


def is_recording() -> bool:
    """Whether the next operator would be recorded. False inside another operator, or within `untraced`."""
    has_mode = any(issubclass(mode, RecordingMode) for mode in dispatch_modes())
    return has_mode and not _C._dispatch_tls_is_dispatch_key_excluded(_C.DispatchKey.Python)


def untraced() -> AbstractContextManager[Any]:
    """A context that is left out of the recording, for a trial or a check that a replay need not repeat."""
    return nullcontext() if recording_mode() is None else _python_dispatch._pop_mode_temporarily()


def as_one_step(function: Callable[..., T], *args: Any) -> T:
    """Call `function`, and record it as one step. It must write to no argument, and return new tensors."""
    active = recording_mode()
    if active is None:
        return function(*args)
    with untraced(), _C.DisableTorchFunction():
        return active.run(function, args, {})  # type: ignore[no-any-return]


def guard_value(flag: Tensor, value: bool = True) -> bool:
    """Whether the one-element tensor `flag` equals `value`, in a way that `maml.compile` can record.

    True becomes a guard that each replay checks, so the caller may take a shortcut. False is not guarded,
    so the caller's code for False must be right for both values.
    """
    active = recording_mode()
    if active is None:
        return bool(flag) is value
    with untraced():
        answer = bool(flag) is value
        active.add_guard(flag, value, answer)
    return answer


class Facts(NamedTuple):
    """What an operator's schema says."""

    name: str
    #: The names of its arguments, and the place and name of each that it writes to.
    arguments: tuple[str, ...]
    writes: tuple[tuple[int, str], ...]
    is_view: bool


@cache
def facts_of(operator: Any) -> Facts:
    """Read the schema of an operator of `torch.ops`. The self-test of `can_record` covers this."""
    schema = operator._schema
    writes = tuple(
        (place, argument.name)
        for place, argument in enumerate(schema.arguments)
        if argument.alias_info is not None and argument.alias_info.is_write
    )
    names = tuple(argument.name for argument in schema.arguments)
    # The unsafe operators return views too, and their schemas do not say so.
    is_view = operator.is_view or schema.name.startswith(("aten::_unsafe_view", "aten::unsafe_"))
    return Facts(schema.name, names, writes, is_view)


def is_operator(function: Any) -> bool:
    return isinstance(function, torch._ops.OpOverload)


def is_control_flow(function: Any) -> bool:
    """Whether `function` is a higher-order operator, such as the one behind `torch.cond`."""
    return isinstance(function, torch._ops.HigherOrderOperator)


def starts_control_flow(frame: FrameType) -> bool:
    """Whether this frame has Dynamo trace the body of `scan`, `map` or `associative_scan`. Fallback: no."""
    home = frame.f_globals.get("__name__")
    return frame.f_code.co_name == "_maybe_compile_and_run_fn" and home == "torch._higher_order_ops.utils"


def generator_identity(generator: torch.Generator) -> int:
    """A number for the C++ generator, which several Python objects may wrap. Fallback: the object's `id`."""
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
    """The hooks on a tensor's gradient. Fallback: none, and replays miss a hook that is added later."""
    before, after = tensor._backward_hooks, tensor._post_accumulate_grad_hooks
    return (*(before or {}).values(), *(after or {}).values()) if before or after else ()


_BEYOND_LAYOUT = attrgetter("is_leaf", "_backward_hooks", "_post_accumulate_grad_hooks", "__dict__")


def _checks_metadata() -> bool:
    def like() -> Tensor:
        return torch.ones(1, 2, 2, dtype=torch.complex64, device="cpu")

    hooked, marked = like().requires_grad_(), like()
    hooked.register_hook(torch.neg)
    vars(marked)["mark"] = 1
    others = [None, marked, like()[:, :1], like()[0], like().mT, like().conj(), like().real.clone()]
    others += [like().as_strided((1, 2, 2), (1, 2, 1)), like().requires_grad_(), like().to("meta")]
    plain, learnt = metadata_check([like()]), metadata_check([like().requires_grad_()])
    unlike = [hooked, like().requires_grad_().clone(), torch.nn.Parameter(like())]
    accepts = plain([like()]) and learnt([like().requires_grad_()])
    return accepts and not any(plain([t]) for t in others) and not any(learnt([t]) for t in unlike)


@private(_checks_metadata, answering(answering(False)))
def metadata_check(tensors: list[Tensor]) -> Callable[[list[Any]], bool]:
    """A quick test that others have the class, layout and flags of `tensors`, and no hooks or attributes.

    It may also say no for tensors that are alike. Fallback: it always says no.
    """
    plain = (Tensor, torch.nn.Parameter)
    if not all(type(t) in plain and t.layout is torch.strided and not t.is_nested for t in tensors):
        return answering(False)
    expected = [(tensor.is_leaf, None, None, dict[str, Any]()) for tensor in tensors]
    if not tensors or list(map(_BEYOND_LAYOUT, tensors)) != expected:
        return answering(False)
    check = _C._dynamo.guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    return lambda others: check(*others) and list(map(_BEYOND_LAYOUT, others)) == expected


def _finds_global_hooks() -> bool:
    names = [name for name, _ in _global_hooks()]
    return "_global_forward_hooks" in names and "_global_optimizer_pre_hooks" in names


def _global_hooks() -> list[tuple[str, Any]]:
    homes = (sys.modules["torch.nn.modules.module"], sys.modules["torch.optim.optimizer"])
    return [(n, table) for home in homes for n, table in vars(home).items() if re.match("_global_.*hooks", n)]


@private(_finds_global_hooks, answering([]))
def global_hooks() -> list[Any]:
    """The tables of hooks for all modules and all optimisers. Fallback: replays miss later hooks."""
    return [table for _, table in _global_hooks()]


def has_cpp_compiler() -> bool:
    """Whether Inductor finds a C++ compiler. Fallback: no."""
    try:
        from torch._inductor.cpp_builder import get_cpp_compiler

        return bool(get_cpp_compiler())
    except Exception:
        return False


def has_triton() -> bool:
    """Whether Inductor finds a Triton that can load its driver for the GPU. Fallback: no."""
    try:
        from torch.utils import _triton

        return _triton.has_triton() and _triton.triton_backend() is not None
    except Exception:
        return False


def trace_operators(function: Callable[..., Any], inputs: list[Tensor]) -> torch.fx.GraphModule:
    """`function` as a graph for `run_inductor`, made without computing. If this raises, it runs as it is."""
    from torch.fx.experimental.proxy_tensor import make_fx

    return make_fx(function, tracing_mode="fake")(*inputs)


def run_inductor(graph: torch.fx.GraphModule, inputs: list[Tensor], options: dict[str, Any]) -> Any:
    """`graph`, compiled or read from Inductor's cache. If this raises, the caller keeps the graph."""
    from torch import _inductor

    if not options.get("fx_graph_cache", True):
        return _inductor.compile(graph, [*inputs], options)
    # `_inductor.compile` has no shape environment, without which it passes the cache by.
    return _inductor.standalone_compile(
        graph, [*inputs], dynamic_shapes="from_example_inputs", options={"config_patches": options}
    )
