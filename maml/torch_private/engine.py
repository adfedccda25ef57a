"""Autograd's engine, for the library's own backward passes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function_unary

from maml.torch_private.self_tests import leaf, private
from maml.torch_private.transforms import is_eager

_PLAIN_TYPES = frozenset((Tensor, torch.nn.Parameter))


def _public_gradients(
    outputs: Sequence[Tensor], inputs: Sequence[Tensor], seeds: Sequence[Tensor], retain: bool, create: bool
) -> Sequence[Tensor | None]:
    return torch.autograd.grad(outputs, inputs, seeds, retain, create, allow_unused=True)


def _runs_the_engine() -> bool:
    x, unused = leaf(), leaf()
    cube: Any = x**3
    slope, nothing = run_engine((cube,), (x, unused), (2 * x.detach(),), True, True)
    (bend,) = run_engine((slope,), (x,), (x.detach(),), False, False)
    is_right = bool((slope == 6).all() and (bend == 12).all()) and not bend.requires_grad
    is_right &= nothing is None and x.grad is None
    run_engine((cube,), (), (x.detach(),), False, False)  # Its graph must still be there.
    return is_right and torch.equal(x.grad, 3 * x)  # type: ignore[arg-type]


def run_engine(outputs: Any, inputs: Any, seeds: Any, retain_graph: bool, create_graph: bool) -> Any:
    """The call that function modes see in place of `autograd.grad`, or without `inputs`, of `backward`."""
    if has_torch_function_unary(outputs[0]):
        return handle_torch_function(run_engine, (), outputs, inputs, seeds, retain_graph, create_graph)
    run = torch.autograd.graph._engine_run_backward
    return run(outputs, seeds, retain_graph, create_graph, inputs, True, accumulate_grad=not inputs)


@private(_runs_the_engine, _public_gradients)
def gradients_of(
    outputs: Sequence[Tensor], inputs: Sequence[Tensor], seeds: Sequence[Tensor], retain: bool, create: bool
) -> Sequence[Tensor | None]:
    """`autograd.grad` with `allow_unused`, for seeds that are known to have their outputs' shapes and dtypes.

    It skips that function's checks, which take several Python calls for each tensor.
    """
    if not (inputs and _are_plain(*outputs, *inputs)):
        return _public_gradients(outputs, inputs, seeds, retain, create)
    return run_engine(tuple(outputs), tuple(inputs), tuple(seeds), retain, create)  # type: ignore[no-any-return]


@private(_runs_the_engine, lambda outputs, seeds: torch.autograd.backward(outputs, seeds))
def backward_from(outputs: Sequence[Tensor], seeds: Sequence[Tensor]) -> None:
    """`autograd.backward`, for such seeds."""
    if _are_plain(*outputs):
        run_engine(tuple(outputs), (), tuple(seeds), False, False)
    else:
        torch.autograd.backward(outputs, seeds)


def _are_plain(*tensors: Tensor) -> bool:
    return is_eager() and _PLAIN_TYPES.issuperset(map(type, tensors))
