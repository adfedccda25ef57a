"""Layer norm and RMS norm, which is layer norm without the means.

With n = r (x - mean x) the normalised input, the Jacobian of n is symmetric:
J t = r (t - mean t - n mean(t n)).
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from maml.ops.context import Chooser, autocast_enabled
from maml.ops.fused.formula import (
    Formula,
    Tensors,
    apply,
    is_followed,
    is_large,
    may_overwrite,
    with_tasks_first,
)
from maml.ops.substitution import entry_points, widened

_aten = torch.ops.aten


class _Normalised:
    def __init__(self, centred: bool, x: Tensor, axes: int, eps: float) -> None:
        self._x, self._size, self._axes = widened(x), x.shape[-axes:], list(range(-axes, 0))
        self._centred, self._mean = centred, None
        if centred and not is_followed():
            self.n, self._mean, self.r = torch.native_layer_norm(self._x, self._size, None, None, eps)
        else:
            x = self.centre(self._x)
            self.r = torch.rsqrt(self.mean(x.square()) + eps)
            self.n = x * self.r

    def mean(self, t: Tensor) -> Tensor:
        return t.mean(self._axes, keepdim=True)

    def centre(self, t: Tensor) -> Tensor:
        return t - self.mean(t) if self._centred else t

    def jacobian_times(self, t: Tensor) -> Tensor:
        if self._mean is None:
            return torch.addcmul(self.centre(t), self.n, self.mean(t * self.n), value=-1) * self.r
        operands = t.contiguous(), self._x, self._size, self._mean, self.r, None, None
        return _aten.native_layer_norm_backward(*operands, [True, False, False])[0]  # type: ignore[no-any-return]


def _value(
    centred: bool, x: Tensor, scale: Any, shift: Any, axes: int, eps: float, dtype: torch.dtype, _: bool
) -> Tensor:
    stock: Any = F.layer_norm if centred else F.rms_norm
    affine = (scale, shift) if centred else (scale,)
    if x.dtype == dtype and all(t is None or (t.ndim == axes and t.dtype == dtype) for t in affine):
        return stock(x, x.shape[-axes:], *affine, eps=eps).to(dtype)  # type: ignore[no-any-return]
    y = stock(widened(x), x.shape[-axes:], eps=eps)
    y = y if scale is None else y.mul_(scale)
    return (y if shift is None else y.add_(shift)).to(dtype)  # type: ignore[no-any-return]


def _first(centred: bool, g: Tensor, x: Tensor, scale: Any, shift: Any, *constants: Any) -> Any:
    axes, eps, _, learnt = constants
    norm, g = _Normalised(centred, x, axes, eps), widened(g)
    dx = norm.jacobian_times(g if scale is None else g * scale)
    return (dx, None if scale is None else g * norm.n, g) if learnt else (dx, None, None)


def _second(
    centred: bool, v: Tensor, u: Any, w: Any, g: Tensor, x: Tensor, scale: Any, *rest: Any
) -> Tensors:
    """Differentiate  sum(v dx) + sum(u dscale) + sum(w dshift)."""
    _, axes, eps, *_ = rest
    norm, g, v = _Normalised(centred, x, axes, eps), widened(g), widened(v)
    h, n, r = g if scale is None else g * scale, norm.n, norm.r
    jv = norm.jacobian_times(v)
    # sum(v J h) depends on x through n and through r.
    of_n = _plus_product(h * (norm.mean(v * n) * -r), v, norm.mean(h * n) * -r)
    of_r = norm.mean(jv * h) * -r
    dg, dscale = jv if scale is None else jv * scale, None
    if u is not None:
        dg, dscale, of_n = _plus_product(dg, n, u), jv * g, _plus_product(of_n, g, u)
    return dg if w is None else dg + w, _plus_product(norm.jacobian_times(of_n), n, of_r), dscale


def _plus_product(temporary: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return temporary.addcmul_(a, b) if may_overwrite() else torch.addcmul(temporary, a, b)


LAYER_NORM = Formula("layer_norm", partial(_value, True), partial(_first, True), partial(_second, True))
RMS_NORM = Formula("rms_norm", partial(_value, False), partial(_first, False), partial(_second, False))


def normalize_large(
    chooser: Chooser,
    formula: Formula,
    operands: tuple[Tensor, Tensor | None, Tensor | None],
    axes: int,
    eps: float,
    dtype: torch.dtype,
) -> Tensor:
    """The norm over the last `axes` axes, in `dtype`. The operands are the input, the scale and the shift."""

    def run(x: Tensor, *affine: Tensor | None) -> Tensor:
        # Each task's own scale and shift are broadcast over its rows.
        rows = (slice(None), *[None] * (x.ndim - axes - 1))
        affine = tuple(t if t is None or t.ndim == axes else t[rows] for t in affine)
        learnt = any(t is not None and t.requires_grad for t in affine)
        return apply(chooser, formula, [x.contiguous(), *affine], axes, eps, dtype, learnt)

    return with_tasks_first(run, *operands)


def rms_norm(
    chooser: Chooser,
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
) -> Any:
    if not is_large(input, weight) or not isinstance(normalized_shape, Sequence) or not normalized_shape:
        return NotImplemented
    size, dtype = tuple(normalized_shape), input.dtype
    if input.shape[-len(size) :] != size or (weight is not None and weight.shape != size):
        return NotImplemented
    if not input.is_contiguous():  # Stock PyTorch's result may then keep the input's layout.
        return NotImplemented
    if autocast_enabled(input.device) or (weight is not None and weight.dtype != dtype):
        # The result's dtype differs between PyTorch's versions, so one element is tried.
        x, scale = (
            t if t is None else torch.ones(1, dtype=t.dtype, device=t.device) for t in (input, weight)
        )
        dtype = F.rms_norm(x, (1,), scale).dtype  # type: ignore[arg-type]
    eps = torch.finfo(torch.promote_types(input.dtype, torch.float32)).eps if eps is None else eps
    return normalize_large(chooser, RMS_NORM, (input, weight, None), len(size), eps, dtype)


SUBSTITUTES: dict[Any, Callable[..., Any]] = {F.rms_norm: rms_norm, **entry_points("rms_norm", rms_norm)}
