"""Run PyTorch's control flow operators as Python's `if` and `for`, which differentiate to any order.

`torch.cond`, `scan` and the others each trace their functions, and then call one of these operators.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from maml.torch_private.self_tests import answering, leaf, private

Body = Callable[..., Any]


def _cond(predicate: Any, if_true: Body, if_false: Body, operands: Sequence[Any]) -> Any:
    return (if_true if predicate else if_false)(*operands)


def _while_loop(condition: Body, body: Body, carry: Sequence[Any], constants: Sequence[Any]) -> Any:
    carry = [value.clone() if isinstance(value, Tensor) else value for value in carry]
    while condition(*carry, *constants):
        carry = body(*carry, *constants)
    return tuple(carry)


def _scan(body: Body, carry: Sequence[Tensor], xs: Sequence[Tensor], constants: Sequence[Any]) -> Any:
    if not xs or not len(xs[0]):
        return NotImplemented  # With no rows, only PyTorch's operator knows the results' shapes.
    rows = []
    for row in zip(*xs, strict=True):
        results = body(*carry, *row, *constants)
        carry = results[: len(carry)]
        rows.append(results[len(carry) :])
    return *carry, *(None if column[0] is None else torch.stack(column) for column in zip(*rows, strict=True))


def _map(body: Body, xs: Sequence[Tensor], constants: Sequence[Any]) -> Any:
    return _scan(body, (), xs, constants)


def _associative_scan(combine: Body, xs: Sequence[Tensor], constants: Sequence[Any]) -> Any:
    if not len(xs[0]):
        return NotImplemented
    rows = list(zip(*xs, strict=True))
    for place in range(1, len(rows)):
        rows[place] = combine(*rows[place - 1], *rows[place], *constants)
    return tuple(map(torch.stack, zip(*rows, strict=True)))


_LOOPS: dict[str, Body] = {
    "cond": _cond,
    "while_loop": _while_loop,
    "scan": _scan,
    "map_impl": _map,
    "associative_scan": _associative_scan,
}
CONTROL_FLOW: dict[Any, Body] = {
    getattr(torch.ops.higher_order, name): loop
    for name, loop in _LOOPS.items()
    if hasattr(torch.ops.higher_order, name)
}


def _knows_control_flow() -> bool:
    x = leaf().detach().cumsum(0)
    row, constant = x[0] + 2, x[0] + 4
    calls: dict[Body, tuple[Any, ...]] = {
        _cond: (x.sum() < 0, lambda a: (a + 1,), lambda a: (a - 1,), (x,)),
        _while_loop: (lambda a, c: a.sum() < 40, lambda a, c: (2 * a + c,), (row,), (constant,)),
        _scan: (lambda a, b, c: [2 * a + b * c, a - b], [row], [x], (constant,)),
        _map: (lambda a, c: [a - c], [x], [constant]),
        _associative_scan: (lambda a, b: [b.clone()], [x], ()),
    }
    return all(
        torch.equal(ours, stock)
        for operator, loop in CONTROL_FLOW.items()
        for ours, stock in zip(loop(*calls[loop]), operator(*calls[loop]), strict=True)
    )


@private(_knows_control_flow, answering(NotImplemented))
def run_in_python(operator: Any, args: tuple[Any, ...]) -> Any:
    """Run an operator of `CONTROL_FLOW`. On NotImplemented, the caller runs PyTorch's first-order one."""
    loop = CONTROL_FLOW[operator]
    # Under a dispatch mode, Dynamo leaves a body untraced, and its results are then no flat list.
    if loop not in (_cond, _while_loop) and not isinstance(args[0], torch.fx.GraphModule):
        return NotImplemented
    return loop(*args) if len(args) == loop.__code__.co_argcount else NotImplemented
