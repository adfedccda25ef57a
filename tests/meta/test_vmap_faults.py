"""Where `vmap`'s own rule is wrong, batched tasks still get what a loop gives them."""

import itertools

import pytest
import torch

from tests.support.substituted import leaves
from tests.sweep.judging import Curve, Sample, judge_tasks

INDEX = torch.tensor([2, 0])
RIGHT = {
    "a number beside a list": (lambda x: x[:, [1, 0], x.sum(0).argmax() % 2], [(2, 2, 2)]),
    "select_scatter": (lambda x, s: torch.select_scatter(x, s, 1, 2), [(2, 3), (2,)]),
    "select_scatter method": (lambda x, s: x.select_scatter(src=s, axis=-2, index=-1), [(2, 3), (3,)]),
    "select_scatter aten": (lambda x, s: torch.ops.aten.select_scatter.default(x, s, 0, 1), [(3,), ()]),
    "slice_scatter": (lambda x, s: x.slice_scatter(s, -1, -3, 99, 2), [(2, 4), (2, 2)]),
    "index_fill": (lambda x, v, i: x.index_fill(-1, i, value=v), [(2, 4), ()], INDEX),
    "index_fill_": (lambda x, v, i: (x + 0 * (v + i[0])).index_fill_(1, i, v), [(2, 4), ()], INDEX),
    "solve": (lambda A, B: torch.linalg.solve(A + 4 * torch.eye(2), B), [(2, 2, 2), (2, 3)]),
    "solve_ex": (lambda A, B: torch.linalg.solve_ex(A=A + 4 * torch.eye(2), B=B), [(2, 2), (2, 2, 2)]),
    "lstsq": (lambda A, B: torch.linalg.lstsq(A, B, driver="gels").solution, [(2, 2, 2), (2, 2)]),
    "lu_solve": (lambda A, B: torch.linalg.lu_solve(*torch.linalg.lu_factor(A), B), [(2, 2), (2, 2, 2)]),
}
UNBATCHED = {
    "a number apart from a list": (lambda x: x[:, [1, 0], :, x.sum(0).argmax() % 2], [(2, 2, 2, 2)]),
    "lstsq": (lambda A, B: torch.linalg.lstsq(A, B, driver="gels").solution, [(1, 3, 3), (3, 2)]),
    "as_strided": (lambda x: x.as_strided((2, 2), (3, 1)), [(3, 3)]),
    "embedding": (lambda table: torch.embedding(table, INDEX, 1), [(3, 2)]),
}


def verdicts(function, shapes, *others):
    """For each choice of the operands that are a task's own, and for both places of the task axis."""
    tensors = [*leaves(*shapes), *others]
    choices = [own for size in (1, 2, 3) for own in itertools.combinations(range(len(tensors)), size)]
    curves = [Curve(Sample("", function, tensors, number)) for number in (0, 1)]
    return {judge_tasks(curve, own)[0] for curve in curves for own in choices}


@pytest.mark.parametrize("case", RIGHT)
def test_batched_and_right(case):
    assert verdicts(*RIGHT[case]) == {"right"}


@pytest.mark.parametrize("case", UNBATCHED)
def test_one_task_at_a_time(case):
    assert verdicts(*UNBATCHED[case]) == {"right, one task at a time"}
