"""PyTorch's `foreach` operators, which on a GPU treat a list of tensors in one launch."""

from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from maml.torch_private.self_tests import answering, leaf, private

K = TypeVar("K")


def _copies_many() -> bool:
    tensor = leaf().detach().T
    (copy,) = _copy_many([tensor])
    return (
        torch.equal(copy, tensor)
        and copy.stride() == tensor.stride()
        and copy.data_ptr() != tensor.data_ptr()
    )


@private(_copies_many, lambda tensors: [tensor.clone() for tensor in tensors])
def _copy_many(tensors: list[Tensor]) -> list[Tensor]:
    return list(torch._foreach_mul(tensors, 1))


def copies(tensors: dict[K, Tensor]) -> dict[K, Tensor]:
    """A clone of each tensor. On a GPU, one launch copies all the dense tensors of a dtype."""
    groups: dict[torch.dtype, list[K]] = {}
    for name, t in tensors.items():
        if t.is_cuda and type(t) is Tensor and t.layout == torch.strided and t.dtype != torch.bool:
            groups.setdefault(t.dtype, []).append(name)
    done: dict[K, Tensor] = {}
    for names in groups.values():
        done.update(zip(names, _copy_many([tensors[name] for name in names]), strict=True))
    return {name: done[name] if name in done else tensor.clone() for name, tensor in tensors.items()}


def _copies_into() -> bool:
    sources = [leaf().detach().T, 2 * leaf().detach()]
    copy_into(targets := [torch.zeros_like(source) for source in sources], sources)
    return all(map(torch.equal, targets, sources))


@private(_copies_into, lambda targets, sources: list(map(Tensor.copy_, targets, sources)))
def copy_into(targets: list[Tensor], sources: list[Tensor]) -> None:
    """Copy each source into its target. One launch needs one dtype, and dense pairs of equal strides."""
    torch._foreach_copy_(targets, sources)


def _adds_many() -> bool:
    a, b, unused = leaf(), leaf(), leaf()
    total, _ = add_many([a, unused], [b, unused], 2.0)
    of_a, of_b, of_unused = torch.autograd.grad(total.sum(), (a, b, unused), allow_unused=True)
    right = torch.equal(total, 3 * a) and torch.equal(of_a, a) and torch.equal(of_b, 2 * b)
    return right and (of_unused is None or not of_unused.any())


@private(_adds_many, lambda xs, ys, alpha: [x.add(y, alpha=alpha) for x, y in zip(xs, ys, strict=True)])
def add_many(tensors: list[Tensor], others: list[Tensor], alpha: float) -> list[Tensor]:
    """Each tensor plus `alpha` times its other, differentiably. One launch needs pairs of equal strides."""
    return list(torch._foreach_add(tensors, others, alpha=alpha))


class ForeachOperators(NamedTuple):
    """ATen operators on two lists. The second list of `scale` holds numbers."""

    add: Any
    multiply: Any
    scale: Any
    copy_: Any


def _has_foreach_operators() -> bool:
    foreach, x = foreach_operators(), (3 * leaf().detach()).T
    assert foreach is not None
    results = [*foreach.add([x], [x], alpha=2), *foreach.multiply([x], [x]), *foreach.scale([x], [3])]
    foreach.copy_([copy := torch.zeros_like(x)], [3 * x])
    return all(torch.equal(result, 3 * x) and result.stride() == x.stride() for result in (*results, copy))


@private(_has_foreach_operators, answering(None))
def foreach_operators() -> ForeachOperators | None:
    """Fallback: None, and each tensor has its own launch."""
    aten = torch.ops.aten
    return ForeachOperators(
        aten._foreach_add.List,
        aten._foreach_mul.List,
        aten._foreach_mul.ScalarList,
        aten._foreach_copy_.default,
    )
