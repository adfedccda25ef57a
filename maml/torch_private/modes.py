"""This thread's stacks of modes, hooks and transforms."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Self, TypeVar

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _python_dispatch

from maml.torch_private.self_tests import answering, leaf, private, refusing

F = TypeVar("F", bound=Callable[..., Any])

_C: Any = torch._C
_NESTINGS = {"Vmap": "vmap", "Grad": "grad", "Jvp": "jvp", "Functionalize": "func"}


def skipped_by_dynamo(function: F) -> F:
    """Keep Dynamo from compiling `function`, or what it calls, as a frame of its own. It may still inline it.

    `torch.compiler.disable` would import Dynamo, which takes seconds, and break the graph at every call.
    Fallback: `function` is left as it is, and `Mode` refuses to run once Dynamo is loaded.
    """
    try:
        frames = _C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    except (AttributeError, TypeError):
        _exposed.append(function)
    return function


_exposed: list[Callable[..., Any]] = []


class Mode(TorchFunctionMode):
    """The base of all our function modes.

    Where Dynamo gives up on a user's frame, as at a graph break in a loop, it compiles the frames below.
    It would compile a mode's handler for one tensor method, and then run that code for other methods too.
    """

    def __init_subclass__(cls) -> None:
        skipped_by_dynamo(cls.__torch_function__)

    def __enter__(self) -> Self:
        if _exposed and "torch._dynamo" in sys.modules:
            refusing("keep torch.compile out of its own code")()
        super().__enter__()
        return self


class _Counting(TorchFunctionMode):
    calls = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.calls += 1
        return func(*args, **(kwargs or {}))


def _knows_function_modes() -> bool:
    with _Counting(), _Counting() as inner, unintercepted():
        leaf()
        top = innermost_function_mode()
    return top is inner and not inner.calls and innermost_function_mode() is None


@private(_knows_function_modes, answering(None))
def innermost_function_mode() -> Any:
    """The `TorchFunctionMode` that sees calls first. Fallback: None, and a policy enters a new mode."""
    depth = _C._len_torch_function_stack()
    return _C._get_function_stack_at(depth - 1) if depth else None


@private(_knows_function_modes, nullcontext)
def unintercepted() -> AbstractContextManager[Any]:
    """A context whose calls no `TorchFunctionMode` sees. Use it only to save time."""
    return _C.DisableTorchFunction()  # type: ignore[no-any-return]


@private(_knows_function_modes, answering(False))
def has_foreign_function_mode() -> bool:
    """Whether a `TorchFunctionMode` is active that is neither PyTorch's own nor ours."""
    modes = map(_C._get_function_stack_at, range(_C._len_torch_function_stack()))
    return not all(type(mode).__module__.startswith(("torch.", "maml.")) for mode in modes)


def dispatch_modes() -> list[type]:
    """The class of each active dispatch mode. Fallback: an empty list."""
    try:
        depth = _C._len_torch_dispatch_stack()
        return [type(_C._get_dispatch_stack_at(i)) for i in range(depth)] if depth else []
    except AttributeError:
        return []


def foreign_dispatch_modes() -> tuple[type, ...]:
    modes = dispatch_modes()
    return (
        tuple(mode for mode in modes if not mode.__module__.startswith(("torch.", "maml."))) if modes else ()
    )


def _sees_tracers() -> bool:
    # A stand-in for `make_fx`'s mode, whose import takes a second.
    class Tracer(_python_dispatch.TorchDispatchMode):
        _mode_key = _C._TorchDispatchModeKey.PROXY

        def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            raise NotImplementedError

        @classmethod
        def _should_skip_dynamo(cls) -> bool:
            return False

    _C._push_on_torch_dispatch_stack(Tracer())
    return fx_tracing() and _C._unset_dispatch_mode(Tracer._mode_key) is not None and not fx_tracing()


@private(_sees_tracers, lambda: any("Proxy" in m.__name__ or "Fake" in m.__name__ for m in dispatch_modes()))
def fx_tracing() -> bool:
    """Whether `make_fx` or a fake mode is running. Fallback: the modes' names.

    Such a graph has no guards, so the library must take no shortcut by value, and use only ATen's operators.
    """
    if _C._dispatch_tls_is_dispatch_key_included(_C.DispatchKey.PreDispatch):
        return True
    keys = _C._TorchDispatchModeKey
    return bool(_C._len_torch_dispatch_stack()) and any(map(_C._get_dispatch_mode, (keys.PROXY, keys.FAKE)))


def _unwinds() -> bool:
    unwind = stack_unwinder()
    mode = _Counting().__enter__()
    torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone).__enter__()
    _C._functorch._vmap_increment_nesting(2, "error")
    _C._functorch._grad_increment_nesting()
    _C._functorch._jvp_increment_nesting()
    _C._functorch._func_increment_nesting(False)
    unwind()
    hooks = _C._autograd._top_saved_tensors_default_hooks(True)
    return leaf().requires_grad and not (mode.calls or hooks or _C._are_functorch_transforms_active())


@private(_unwinds, answering(lambda: None))
def stack_unwinder() -> Callable[[], None]:
    """A function that restores the stacks to their present state, should an interrupt skip a `with` exit."""
    functorch, autograd = _C._functorch, _C._autograd
    modes = [_C._get_function_stack_at(i) for i in range(_C._len_torch_function_stack())]
    transforms = functorch.get_dynamic_layer_stack_depth()
    hooks, function_state = autograd._top_saved_tensors_default_hooks(True), _C._get_torch_function_state()

    def unwind() -> None:
        _C._set_torch_function_state(function_state)
        while _C._len_torch_function_stack():
            _C._pop_torch_function_stack()
        for mode in modes:
            _C._push_on_torch_function_stack(mode)
        # One by one, since PyTorch 2.11's own call for this removes two transforms for each that it should.
        while functorch.get_dynamic_layer_stack_depth() > transforms:
            kind = _NESTINGS[functorch.peek_interpreter_stack().key().name]
            getattr(functorch, f"_{kind}_decrement_nesting")()
        while autograd._top_saved_tensors_default_hooks(True) not in (hooks, None):
            autograd._pop_saved_tensors_default_hooks()

    return unwind
