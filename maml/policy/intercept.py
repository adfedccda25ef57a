"""Swap PyTorch's functions for our operators, in the current thread, while a policy is active."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from maml.errors import UserError
from maml.ops.attention.calls import is_causal_bias
from maml.ops.context import Chooser
from maml.ops.distances.squares import ROOTS, follow
from maml.ops.fused.written_out import STARTS, CallSequence
from maml.ops.linear import needs_padding
from maml.ops.nested_forward import with_outer_tangents
from maml.ops.table import SUBSTITUTES
from maml.policy.audit import BACKWARD_PASSES, audited, note_backward_pass, raise_explained
from maml.policy.detached import note_call, with_watched_context
from maml.policy.recomputation import bind_checkpoints, notice_start
from maml.torch_private import (
    CONTROL_FLOW,
    FUNCTION_CALL,
    INPUT_MARKERS,
    Mode,
    fx_tracing,
    in_function_forward,
    inside_transform,
    is_eager,
    maybe_checkpointing,
    next_node_number,
    run_in_python,
    transform_kinds,
    transforms_active,
)
from maml.trees import tree_map

_READ_DEVICE = Tensor.device.__get__  # type: ignore[attr-defined]
# These accessors compute nothing, and make up half of all calls, so they are passed on at once.
_PLAIN_ACCESSORS = frozenset(
    (
        Tensor.grad.__set__,  # type: ignore[union-attr]
        *(getattr(Tensor, name).__get__ for name in ("grad", "shape", "dtype", "ndim", "requires_grad")),
        Tensor.dim,
        Tensor.size,
    )
)
_WATCHED = frozenset((*SUBSTITUTES, *BACKWARD_PASSES, *INPUT_MARKERS, *CONTROL_FLOW, FUNCTION_CALL))
# Linear layers are common, and few need padding. A quick look tells which.
_LINEAR = F.linear
_WATCHED -= {_LINEAR}
_PLAIN_TYPES = ((), (Tensor,))
_PLAIN_HANDLER = Tensor.__torch_function__.__func__  # type: ignore[attr-defined]
_NO_HANDLER = torch.nn.Parameter.__torch_function__


class Interceptor(Mode):
    """A policy's function mode. `chooser` is None, and nothing is swapped, for "stock" or an outer policy."""

    def __init__(self) -> None:
        super().__init__()
        self.chooser: Chooser | None = None
        self._sequence: CallSequence | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # The compiler traces this method, and must find stock PyTorch.
        if is_dynamo_compiling() or func in _PLAIN_ACCESSORS:
            return func(*args, **kwargs) if kwargs else func(*args)
        kwargs, chooser = kwargs or {}, self.chooser
        in_forward = False
        if maybe_checkpointing():
            bind_checkpoints()
            in_forward = chooser is not None and in_function_forward()
        try:
            if func == _READ_DEVICE:
                notice_start()
                return func(*args)
            if chooser is None:
                if func in BACKWARD_PASSES:  # Inner steps are recomputed on the stock route too.
                    note_backward_pass(func, args, kwargs)
                result = func(*args, **kwargs)
            elif (func in STARTS or self._sequence) and (sequence := self._sequence_of(func, args, kwargs)):
                if (result := sequence.ending(chooser, args)) is None:
                    result = func(*args, **kwargs)
                    self._sequence = sequence.with_result(result)
            elif not (ROOTS or func in _WATCHED or (func is _LINEAR and needs_padding(*args, **kwargs))):
                result = func(*args, **kwargs)
            elif func in CONTROL_FLOW:
                result = self._control_flow(chooser, func, args, kwargs)
            elif ROOTS:  # A norm's result is alive, and a later square of it needs its curvature.
                result = follow(func, args, kwargs, partial(_dispatch, chooser, func, types))
            elif types in _PLAIN_TYPES and is_eager() and (substitute := SUBSTITUTES.get(func)):
                result = substitute(chooser, *args, **kwargs)  # What `_dispatch` comes to in the usual case.
                result = func(*args, **kwargs) if result is NotImplemented else result
            else:
                result = _dispatch(chooser, func, types, *args, **kwargs)
        except RuntimeError as error:
            if chooser is not None:
                raise_explained(error)
            raise
        if in_forward:
            note_call(func, args, kwargs, result, next_node_number())
        return result

    def _sequence_of(self, func: Any, args: Any, kwargs: dict[str, Any]) -> CallSequence | None:
        """The written-out GELU or RMS norm that this call continues or may start."""
        sequence, self._sequence = self._sequence, None
        if sequence is not None and sequence.goes_on_with(func, args, kwargs):
            return sequence
        # Other live norms must make no difference, as a checkpoint's two passes must save the same.
        may_start = func in STARTS and args and id(args[0]) not in ROOTS
        return CallSequence.started_by(func, args) if may_start else None

    def _control_flow(self, chooser: Chooser, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Run `torch.cond`, `scan` and their like in Python, as their backward drops second-order terms."""
        # Python cannot branch on a value that is traced, or that differs between samples.
        opaque = fx_tracing() or _obstacle([]) or "Vmap" in transform_kinds()
        if not opaque and not any(kwargs.values()):
            with self:  # The body's operators need their substitutes too.
                result = run_in_python(func, args)
            if result is not NotImplemented:
                chooser.note(func.__name__, "run as Python's control flow")
                return result
        return func(*args, **kwargs)


def _dispatch(chooser: Chooser, func: Any, types: Any, /, *args: Any, **kwargs: Any) -> Any:
    if func in BACKWARD_PASSES:
        return audited(chooser, func, args, kwargs)
    if func is FUNCTION_CALL:
        return func(with_watched_context(with_outer_tangents(chooser, args[0])), *args[1:], **kwargs)
    # Later versions of PyTorch have left inference mode by this point.
    if func in INPUT_MARKERS and torch.is_inference_mode_enabled() and inside_transform("Grad", "Jvp"):
        raise UserError(
            f"Under torch.inference_mode(), the torch.func of PyTorch {torch.__version__} gives zero for "
            "every derivative. Use torch.no_grad() instead, or PyTorch 2.14 or later."
        )
    if func in SUBSTITUTES:
        subclasses = [kind for kind in types if not _is_transparent(kind)] if types else []
        if obstacle := _obstacle(subclasses):
            chooser.note(func.__name__, f"left to stock PyTorch, {obstacle}", advice="")
        elif (result := SUBSTITUTES[func](chooser, *args, **kwargs)) is not NotImplemented:
            return _as_subclass(result, subclasses[0]) if subclasses else result
    return func(*args, **kwargs)


def _is_transparent(kind: type[Tensor]) -> bool:
    """Whether an argument of this type leaves a call, and its result's type, as they are."""
    return kind is Tensor or kind.__torch_function__ is _NO_HANDLER or is_causal_bias(kind)


def _obstacle(subclasses: list[type[Tensor]]) -> str | None:
    """Why the present call must go to stock PyTorch, or None if it may be replaced."""
    for kind in subclasses:
        if getattr(kind.__torch_function__, "__func__", None) is not _PLAIN_HANDLER:
            return f"as {kind.__name__} has its own __torch_function__"
    if torch.jit.is_tracing() or torch.compiler.is_exporting():
        return "while tracing"
    return "under functionalize" if transforms_active() and inside_transform("Functionalize") else None


def _as_subclass(result: Any, kind: type[Tensor]) -> Any:
    """Give the result's tensors the subclass of an argument, as PyTorch's own functions do."""
    return tree_map(lambda t: t.as_subclass(kind) if type(t) is Tensor else t, result)
