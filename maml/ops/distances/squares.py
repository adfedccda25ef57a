"""Give the square of a norm its curvature at a zero vector.

There the norm's derivatives are all zero, so by the chain rule its square's would be too. So a norm's result
remembers the smooth square of its zero vectors, through calls that scale or move its entries, and a later
squaring adds that. The term's value is zero, and it is computed only if it is needed.
"""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from maml import torch_private
from maml.ops.distances.non_smooth import NormCall
from maml.torch_private import unwrapped
from maml.trees import tree_flatten, tree_unflatten

# A tensor's entries that come from zero vectors are `scale * sqrt(square)`. Elsewhere both are zero.
Parts = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class _Root:
    parts: Callable[[], Parts]
    origins: frozenset[NormCall]
    # The norm, and the calls that moved its entries since. Equal routes mean equal squares.
    route: tuple[Any, ...]
    calls: int = 0


# By the id of each such tensor that is alive: its root, its count of writes, and what removes the entry.
ROOTS: dict[int, tuple[_Root, int, Any]] = {}
# A recurrence may scale a norm for ever.
_MOST_CALLS = 16

_POWERS = {"pow", "float_power", "square"}
_PRODUCTS = {"mul", "multiply"}
_DOTS = {"dot", "inner", "matmul", "vdot"}
_QUOTIENTS = {"div", "divide", "true_divide", "truediv"}
_SIGNS = {"neg", "negative", "abs", "absolute", "relu"}
_CLAMPS = {"clamp", "clip", "clamp_min"}
_COPIES = {"clone", "contiguous", "float", "double", "half", "bfloat16"}
_COMMUTATIVE = {*_PRODUCTS, "add"}
# The place of the axis among the arguments.
_SELECTIONS = {"min": 1, "max": 1, "sort": 1, "topk": 2}
_MOVES = {
    *("getitem", "select", "narrow", "index_select", "masked_select", "gather", "take", "take_along_dim"),
    *("view", "view_as", "reshape", "reshape_as", "flatten", "unflatten", "ravel", "squeeze", "unsqueeze"),
    *("t", "T", "mT", "transpose", "swapaxes", "permute", "movedim", "flip", "roll", "diag", "diagonal"),
    *("expand", "expand_as", "broadcast_to", "repeat", "repeat_interleave", "tile", "triu", "tril"),
    *("cat", "concat", "stack", "hstack", "vstack", "unbind", "split", "chunk", "where", "masked_fill"),
    *("to", "type_as", "cpu", "cuda"),
}
_NO_USE = {"detach", "data", "zeros_like", "ones_like", "retain_grad", "backward", "grad"}


def differentiating() -> bool:
    wanted = torch.is_grad_enabled() or torch_private.forward_mode_active()
    return wanted and not torch.is_inference_mode_enabled()


def all_false(zero: Tensor) -> bool:
    """Only on a CPU, where looking stalls nothing, and not for a graph that will meet other values."""
    if torch_private.fx_tracing():
        return False
    plain = unwrapped(zero)
    return plain.is_cpu and type(plain) is Tensor and torch_private.guard_value(plain.any(), False)


def rooted(
    length: Tensor,
    zero: Callable[[], Tensor],
    square: Callable[[], Tensor] | None,
    origins: frozenset[NormCall],
) -> Tensor:
    """Make `length` remember its square where `zero`. There is no smooth one unless it is Euclidean."""
    dtype = length.dtype

    def parts() -> Parts:
        assert square is not None
        mask = zero()
        smooth = torch.where(mask, square(), 0).to(dtype)
        return mask.to(dtype), smooth - smooth.detach()

    _remember(length, _Root(parts, origins, (object(),), 0 if square else _MOST_CALLS))
    return length


def lost_square(tensor: Tensor) -> tuple[Tensor, Tensor, frozenset[NormCall]] | None:
    """For a norm's result: itself detached at zero vectors, what its square lacks, and its origins."""
    root = _root(tensor)
    if root is None:
        return None
    scale, square = _answer(root)
    return _cut(tensor, scale), square * scale * scale, root.origins


def follow(func: Any, args: Any, kwargs: dict[str, Any], call: Callable[..., Any]) -> Any:
    """`call(*args, **kwargs)` runs `func`, some of whose arguments may come from a norm."""
    given = [
        tensor
        for value in (*args, *kwargs.values())
        for tensor in (value if type(value) in (list, tuple) else (value,))
        if id(tensor) in ROOTS
    ]
    if not given:
        return call(*args, **kwargs)
    origins = frozenset().union(*(ROOTS[id(tensor)][0].origins for tensor in given))
    name, in_place = _name(func)
    roots = [root for root in map(_root, given) if root is not None]
    known = len(roots) == len(given) and differentiating() and kwargs.get("out") is None
    if known and (squared := _square(name, in_place, args, kwargs, call)) is not None:
        return squared
    # Before the call, which may write to its argument.
    carried = _carry(func, name, in_place, args, kwargs) if known else None
    calls = 1 + max((root.calls for root in roots), default=0)
    result = call(*args, **kwargs)
    results = [r for r in (result if isinstance(result, tuple) else (result,)) if _is_float(r)]
    if carried is not None and (made := carried(result)):
        for tensor, (parts, route) in zip(results, made, strict=False):
            if in_place or not any(tensor is own for own in given):
                _remember(tensor, _Root(parts, origins, route, calls))
    elif name == "detach" and in_place:
        del ROOTS[id(result)]
    elif name.endswith("norm") and known and _root(result) is not None:
        pass  # A Euclidean norm of norms has taken their squares, with `lost_square`.
    elif (results or result is None) and name not in _NO_USE:
        for origin in origins:
            origin.note_other_use()
    return result


def _name(func: Any) -> tuple[str, bool]:
    """One name for the function, the method, the operator and the property, and whether it writes."""
    name = getattr(func, "__name__", "")
    if name == "__get__":
        name = getattr(func.__self__, "__name__", "")
    name = name.partition(".")[0]
    if name in ("__ipow__", "__imul__", "__itruediv__", "__idiv__", "__iadd__", "__isub__"):
        return name[3:-2], True
    if name in ("__rmul__", "__radd__"):
        return name[3:-2], False
    return name.strip("_"), name.endswith("_") and not name.endswith("__")


def _is_float(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def _remember(tensor: Tensor, root: _Root) -> None:
    key, forget = id(tensor), ROOTS.pop
    ROOTS[key] = root, _writes(tensor), weakref.ref(tensor, lambda _: forget(key, None))


def _writes(tensor: Tensor) -> int:
    return torch_private.version(unwrapped(tensor))


def _root(value: Any) -> _Root | None:
    root, writes, _ = ROOTS.get(id(value), (None, 0, None))
    return root if root is not None and root.calls < _MOST_CALLS and writes == _writes(value) else None


def _answer(root: _Root) -> Parts:
    for origin in root.origins:
        origin.squared = True
    return root.parts()


def _cut(tensor: Tensor, scale: Tensor, in_place: bool = False) -> Tensor:
    """`tensor`, detached at zero vectors. The norms then see only other uses, which may need a warning."""
    cut = torch.where((scale != 0) & (tensor == 0), tensor.detach(), tensor)
    return tensor.copy_(cut) if in_place else cut


def _square(name: str, in_place: bool, args: Any, kwargs: Any, call: Callable[..., Any]) -> Tensor | None:
    """The result, if the call is an even power of a norm or a product of one with itself."""
    operands: list[Any] = [*args, *kwargs.values(), 2]  # `square` has no exponent of its own.
    first, other = operands[:2]
    root, twin = _root(first), _root(other)
    if root is None or len(operands) > 3 or (kwargs and not args):
        return None
    if name in _POWERS and type(other) in (int, float) and other > 0 and other % 2 == 0:
        scale, square = _answer(root)
        lost = (square * scale * scale) ** int(other // 2)
        result = call(_cut(first, scale, in_place), *args[1:], **kwargs)
    elif twin is not None and twin.route == root.route and (name in _PRODUCTS or _is_dot(name, first, other)):
        (scale, square), (other_scale, _) = _answer(root), _answer(twin)
        lost = square * scale * other_scale
        other = _cut(other, other_scale)
        result = call(_cut(first, scale, in_place), other)
        lost = lost.sum() if name in _DOTS else lost
    else:
        return None
    lost = lost.nan_to_num().to(result.dtype)  # A scale may be infinite.
    if in_place:
        del ROOTS[id(first)]
    return result.add_(lost) if in_place else result + lost  # type: ignore[no-any-return]


def _is_dot(name: str, first: Tensor, other: Tensor) -> bool:
    return name in _DOTS and first.ndim == other.ndim == 1


Made = list[tuple[Callable[[], Parts], tuple[Any, ...]]]


def _carry(func: Any, name: str, in_place: bool, args: Any, kwargs: Any) -> Callable[[Any], Made] | None:
    """From the call's result to the parts and the route of each tensor in it, if the call keeps roots."""
    roots = [_root(value) for value in args]
    if sum(map(bool, roots)) == 1 and (roots[0] or (name in _COMMUTATIVE and not in_place)):
        own = next(filter(None, roots))
        others = [value for value, root in zip(args, roots, strict=True) if root is None]
        if (scaling := _scaling(name, others, kwargs)) is not None:

            def scaled() -> Parts:
                scale, square = own.parts()
                return torch.broadcast_tensors(scaling(scale), square)  # type: ignore[no-any-return]

            return lambda result: [(scaled, own.route)] if _is_float(result) else []
    if name in _SELECTIONS and roots and (root := roots[0]):
        place, rank = _SELECTIONS[name], args[0].ndim
        axis = args[place] if len(args) > place else kwargs.get("dim", kwargs.get("axis", -1))

        def selected(result: Any) -> Made:
            if not isinstance(result, tuple):
                return []
            index = result[1] if result[1].ndim == rank else result[1].unsqueeze(axis)
            shape = result[1].shape
            return [(lambda: tuple(p.gather(axis, index).view(shape) for p in root.parts()), (object(),))]  # type: ignore[list-item,return-value]

        return selected
    if name in ("sum", "mean") and args and args[0].numel() == 1:
        return _moved(func, args, kwargs)
    return _moved(func, args, kwargs) if name in _MOVES and not in_place else None


def _scaling(name: str, others: list[Any], kwargs: dict[str, Any]) -> Callable[[Tensor], Tensor] | None:
    """What the call does to a small entry, if it keeps the entry in place and in proportion."""
    if name in _COPIES:
        return lambda scale: scale
    if name in _CLAMPS:
        low, high = map((dict(zip(("min", "max"), others, strict=False)) | kwargs).get, ("min", "max"))
        open_above = high is None or (isinstance(high, (int, float)) and high > 0)
        return torch.relu if _is_nought(low) and open_above else None
    if kwargs.keys() - {"inplace", "rounding_mode"} or any(kwargs.values()):
        return None
    if name in _SIGNS:
        return getattr(torch, name)  # type: ignore[no-any-return]
    if len(others) != 1:
        return None
    if name in _PRODUCTS:
        return lambda scale: scale * others[0]
    if name in _QUOTIENTS:
        return lambda scale: scale / others[0]
    return (lambda scale: scale) if name in ("add", "sub") and _is_nought(others[0]) else None


def _is_nought(value: Any) -> bool:
    return isinstance(value, (int, float)) and value == 0


@dataclass(frozen=True)
class _Operand:
    """Stands for a tensor of data, which it does not keep alive."""

    root: _Root | None
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device

    def parts(self) -> Parts:
        if self.root is None:
            zeros = torch.zeros(self.shape, dtype=self.dtype, device=self.device)
            return zeros, zeros
        scale, square = (part.to(self.dtype).contiguous() for part in self.root.parts())
        return scale, square


def _moved(func: Any, args: Any, kwargs: Any) -> Callable[[Any], Made]:
    """The parts are moved by the same call as the entries."""
    leaves, structure = tree_flatten((args, kwargs))
    leaves = [_Operand(_root(v), v.shape, v.dtype, v.device) if _is_float(v) else v for v in leaves]
    route = (func, *map(_route_of, leaves))

    def parts(place: int) -> Parts:
        pairs = [leaf.parts() if isinstance(leaf, _Operand) else (leaf, leaf) for leaf in leaves]
        calls = [tree_unflatten(list(side), structure) for side in zip(*pairs, strict=True)]
        results = [func(*args, **kwargs) for args, kwargs in calls]
        scale, square = (r[place] if isinstance(r, tuple) else r for r in results)
        # What the call filled in is no square.
        return torch.where(square == 0, scale, 0), torch.where(square == 0, square, 0)

    def made(result: Any) -> Made:
        count = len(result) if isinstance(result, tuple) else 1
        return [(partial(parts, place), (*route, place)) for place in range(count)]

    return made


def _route_of(leaf: Any) -> Any:
    if isinstance(leaf, _Operand):
        return leaf.shape, leaf.root and leaf.root.route
    return leaf if isinstance(leaf, (int, float, slice, torch.dtype)) else id(leaf)
