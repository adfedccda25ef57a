"""`torch.func`'s transforms, forward mode, and autograd's own older `vmap`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree

from maml.torch_private.modes import fx_tracing
from maml.torch_private.self_tests import answering, leaf, private, refusing
from maml.torch_private.tracing import RecordingMode, guard_value

# The registry of containers that `torch.func` opens. Its public name is planned, but has not shipped.
pytree: Any = _pytree

_C: Any = torch._C
_OLD_VMAP, _PRE_DISPATCH = map(
    getattr(_C, "_parse_dispatch_key", lambda name: None), ("VmapMode", "PreDispatch")
)


def _under_old_vmap(look: Callable[[Tensor], Tensor]) -> Tensor:
    # `is_grads_batched` uses this `vmap`. Going through autograd would import SymPy.
    return torch._vmap_internals._vmap(look)(torch.stack([leaf().detach()] * 5))  # type: ignore[no-any-return]


def _sees_transforms() -> bool:
    def look(x: Tensor) -> Tensor:
        return x * transforms_active()

    return bool(torch.vmap(look)(leaf()).all() and _under_old_vmap(look).all()) and not transforms_active()


@private(_sees_transforms, answering(True))
def transforms_active() -> bool:
    """Whether a transform or the older `vmap` is running. Callers must be right for a false yes."""
    return bool(_C._are_functorch_transforms_active() or _C._dispatch_tls_is_dispatch_key_included(_OLD_VMAP))


def _sees_forward_mode() -> bool:
    if forward_mode_active():  # The dual level is shared by all threads, and cannot be entered twice.
        return True
    with forward_ad.dual_level():
        return forward_mode_active()


@private(_sees_forward_mode, answering(True))
def forward_mode_active() -> bool:
    """Whether tensors may carry forward-mode tangents."""
    return forward_ad._current_level >= 0


def _sees_either() -> bool:
    return _sees_transforms() and _sees_forward_mode()


@private(_sees_either, answering(True))
def transformed() -> bool:
    """Whether a transform or forward mode is active, so that `requires_grad` may miss a derivative."""
    # The two functions above are inlined, as every operator calls this one.
    return bool(
        _C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or _C._dispatch_tls_is_dispatch_key_included(_OLD_VMAP)
    )


def _sees_all_that_watch() -> bool:
    with RecordingMode():
        under_a_mode = is_eager()
    mapped = torch.vmap(lambda x: x * is_eager())(leaf()), _under_old_vmap(lambda x: x * is_eager())
    return _sees_forward_mode() and not (under_a_mode or any(map(torch.any, mapped))) and not _C._is_tracing()


@private(_sees_all_that_watch, answering(False))
def is_eager() -> bool:
    """Whether operators simply run: under no transform, forward mode, tracer or dispatch mode."""
    return not (
        _C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or _C._len_torch_dispatch_stack()
        or _C._is_tracing()
        or _C._dispatch_tls_is_dispatch_key_included(_OLD_VMAP)
        or _C._dispatch_tls_is_dispatch_key_included(_PRE_DISPATCH)
    )


def _reaches_through_vmap() -> bool:
    def across_slices(column: Tensor) -> Tensor:
        level: Any = vmap_level()
        tensor, axis = unwrap_batched(column, level)
        with outside_transform():
            assert vmap_level() is None
            assert axis is not None
            assert unwrap_batched(whole, level)[1] is None
            total = tensor.cumsum(axis)
        return wrap_batched(total, axis, level)

    whole = leaf()
    return torch.equal(torch.vmap(across_slices, 1, 1)(whole), whole.cumsum(1)) and _shows_function_calls()


# `meta_backward` catches the fallback's error, reports it and runs its tasks one at a time.
@private(_reaches_through_vmap, refusing("batch tasks"))
def vmap_level() -> int | None:
    """The level of the innermost transform, if that is a `vmap`."""
    top = _C._functorch.peek_interpreter_stack()
    return top.level() if top is not None and top.key() == _C._functorch.TransformType.Vmap else None


# The next three need a level from `vmap_level`, whose self-test therefore covers them.
def unwrap_batched(tensor: Tensor, level: int) -> tuple[Tensor, int | None]:
    """The whole tensor behind a `vmap` slice, and its mapped axis (None if it is not mapped)."""
    return _C._functorch._unwrap_batched(tensor, level)  # type: ignore[no-any-return]


def wrap_batched(tensor: Tensor, axis: int, level: int) -> Tensor:
    return _C._functorch._add_batch_dim(tensor, axis, level)  # type: ignore[no-any-return]


def _maps_like_vmap() -> bool:
    def fn(slices: list[Tensor]) -> list[Tensor]:
        return [slices[0].cumsum(0) * slices[1], whole, torch.full((), vmap_level() is not None)]

    whole = leaf()
    ours, theirs = vmap_list(fn, [whole, 2 * whole], 2), _public_vmap_list(fn, [whole, 2 * whole], 2)
    return len(ours) == 3 and all(map(torch.equal, ours, theirs)) and not transforms_active()


def _public_vmap_list(fn: Callable[[list[Tensor]], list[Tensor]], tensors: list[Tensor], size: int) -> Any:
    return torch.vmap(fn, randomness="different")(tensors)


# The self-test's `torch.vmap` also loads the rules that PyTorch registers on first use.
@private(_maps_like_vmap, _public_vmap_list)
def vmap_list(fn: Callable[[list[Tensor]], list[Tensor]], tensors: list[Tensor], size: int) -> list[Tensor]:
    """`vmap` over a first axis of `size`, with different random numbers, and without its walks of pytrees."""
    functorch = _C._functorch
    level = functorch._vmap_increment_nesting(size, "different")
    try:
        results = fn([functorch._add_batch_dim(tensor, 0, level) for tensor in tensors])
        return [functorch._remove_batch_dim(result, level, size, 0) for result in results]
    finally:
        functorch._vmap_decrement_nesting()


class outside_transform:
    """Suspends the innermost transform. Not a generator, which an interrupt could leave to finish later."""

    def __enter__(self) -> None:
        self._layer = _C._functorch.pop_dynamic_layer_stack()

    def __exit__(self, *exception: object) -> None:
        _C._functorch.push_dynamic_layer_stack(self._layer)


def inside_transform(*kinds: str) -> bool:
    """Whether a transform of one of these `transform_kinds` is running. Fallback: no."""
    try:
        return any(kind in kinds for kind in transform_kinds())
    except AttributeError:
        return False


# A function mode sees these calls when `torch.func` marks the inputs of a derivative.
INPUT_MARKERS = frozenset((Tensor.requires_grad_, getattr(torch, "_make_dual", Tensor.requires_grad_)))


def forward_mode_on() -> Any:
    """A context that turns tangents back on, inside a Function's `jvp`. It has no fallback."""
    return forward_ad._set_fwd_grad_enabled(True)


def _reaches_through_old_vmap() -> bool:
    def across_slices(gradient: Tensor) -> Tensor:
        level = old_vmap_level(gradient)
        return wrap_old_batched(unwrap_old_batched(gradient, level).cumsum(0), 0, level)

    return _under_old_vmap(across_slices)[:, 0, 0].tolist() == [1, 2, 3, 4, 5] and not old_vmap_level(leaf())


@private(_reaches_through_old_vmap, answering(0))
def old_vmap_level(tensor: Tensor) -> int:
    """The innermost level at which `is_grads_batched` or `vectorize` has mapped `tensor`, or 0."""
    level = 0
    while _C._functorch.is_legacy_batchedtensor(tensor):
        level += 1
        tensor = torch._remove_batch_dim(tensor, level, 1, 0)
    return level


def unwrap_old_batched(tensor: Tensor, level: int) -> Tensor:
    """The whole tensor behind a slice that is mapped at `level`, with the mapped axis first."""
    return torch._remove_batch_dim(tensor, level, 1, 0)


def wrap_old_batched(tensor: Tensor, axis: int, level: int) -> Tensor:
    return torch._add_batch_dim(tensor, axis, level)


# A function mode sees this call for `Function.apply` under `torch.func`. The Function is its first argument.
FUNCTION_CALL: Any = getattr(
    getattr(torch._functorch, "autograd_function", None), "custom_function_call", None
)


def _shows_function_calls() -> bool:
    seen = []

    class Copy(torch.autograd.Function):
        generate_vmap_rule = True
        forward = staticmethod(lambda x: x.clone())
        setup_context = staticmethod(lambda ctx, inputs, output: None)

    class Watching(TorchFunctionMode):
        def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            seen.append(func is FUNCTION_CALL and args[0] is Copy and transform_kinds() == ["Vmap"])
            return func(*args, **(kwargs or {}))

    with Watching():
        torch.vmap(Copy.apply)(leaf())
    return any(seen)


@private(_shows_function_calls, refusing("look after a custom autograd Function in forward mode"))
def require_function_calls() -> None:
    """Raise unless function modes see `FUNCTION_CALL` on this PyTorch."""


def transform_kinds() -> list[str]:
    """Grad, Jvp or Vmap for each running transform, the outermost first. It has no fallback."""
    return [layer.key().name for layer in _C._functorch.get_interpreter_stack() or ()]


def unwrapped(tensor: Tensor) -> Tensor:
    """The plain tensor behind every transform, with all mapped samples. Only to be read, not computed on."""
    tensor = torch.func.debug_unwrap(tensor)
    while level := old_vmap_level(tensor):
        tensor = unwrap_old_batched(tensor, level)
    return tensor


def any_of(tensor: Tensor) -> bool:
    """`tensor.any()`, over all mapped samples too. False where values cannot be read."""
    if fx_tracing():
        return False
    plain = unwrapped(tensor != 0)
    return not (plain.is_meta or isinstance(plain, torch._subclasses.FakeTensor)) and not guard_value(
        plain.any(), False
    )


def in_graph(tensor: Tensor) -> bool:
    """The true `requires_grad` of `tensor`, which is False on a `vmap` slice. It has no fallback."""
    if transforms_active():
        tensor = tensor.clone()  # Drops the wrapper of a `vjp` that has ended, as any operator does.
    while _C._functorch.is_batchedtensor(tensor):
        tensor = _C._functorch.get_unwrapped(tensor)
    return (unwrapped(tensor) if old_vmap_level(tensor) else tensor).requires_grad


def _sees_wrappers() -> bool:
    x, seen = leaf().detach(), []
    torch.vmap(lambda row: seen.append(have_plain_memory(row)) or row)(x)  # type: ignore[func-returns-value]
    odd = torch._efficientzerotensor(2), torch._neg_view(x), x.to_sparse(), torch._to_functional_tensor(x)
    return have_plain_memory(x) and not any((*seen, *map(have_plain_memory, odd)))


@private(_sees_wrappers, answering(False))
def have_plain_memory(*tensors: Tensor | None) -> bool:
    """Whether each tensor's values lie at `data_ptr()`. Fallback: no, and PyTorch's own kernels run."""
    return all(
        type(tensor) in (Tensor, torch.nn.Parameter)
        and _C._has_storage(tensor)
        and not (tensor.is_neg() or tensor._is_zerotensor() or torch._is_functional_tensor(tensor))
        and not _C._functorch.is_functorch_wrapped_tensor(tensor)
        for tensor in tensors
        if tensor is not None
    )
