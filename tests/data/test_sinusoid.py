import math

import pytest
import torch

from maml import UserError
from maml.data import load_sinusoid


def seeded():
    return torch.Generator().manual_seed(0)


@pytest.mark.parametrize("method", ["sample", "sample_curves"])
def test_both_sets_lie_on_one_curve_from_the_papers_ranges(method):
    episodes = getattr(load_sinusoid(shots=5, queries=7).train, method)(1000, seeded())
    x, y = (torch.cat(pair, 1).double() for pair in zip(episodes.support, episodes.query, strict=True))
    basis = torch.cat([x.sin(), -x.cos()], -1)
    fit = torch.linalg.lstsq(basis, y).solution
    assert (basis @ fit - y).abs().max() < 1e-5
    amplitude, phase = fit.norm(dim=1), fit[:, 1].atan2(fit[:, 0])
    for values, bounds in [(amplitude, (0.1, 5)), (phase, (0, math.pi)), (x, (-5, 5))]:
        assert (values.min().item(), values.max().item()) == pytest.approx(bounds, abs=0.03)


def test_curves_show_the_same_tasks_on_a_grid():
    tasks = load_sinusoid(shots=5, queries=7)
    plain, curves = tasks.test.sample(3, seeded()), tasks.test.sample_curves(3, seeded(), points=11)
    assert tasks.label == "sinusoid (synthetic)"
    assert plain.query[0].shape == plain.query[1].shape == (3, 7, 1)
    assert torch.equal(plain.support[1], curves.support[1])
    assert curves.query[0][..., 0].tolist() == [list(range(-5, 6))] * 3


def test_no_shots_is_refused():
    with pytest.raises(UserError, match="shots"):
        load_sinusoid(shots=0, queries=1)
