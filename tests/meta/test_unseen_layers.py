"""Layers that folding has no rule of its own for, or cannot see, still give the plain loop's gradient."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import maml

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*:FutureWarning", "ignore::DeprecationWarning")


def _convolve_and_norm(x, weight):
    return F.batch_norm(F.conv2d(x, weight, padding=1), None, None, training=True)


class Net(nn.Module):
    def __init__(self, middle):
        super().__init__()
        self.first, self.second = nn.Conv2d(2, 4, 3, padding=1), nn.Conv2d(4, 4, 3, padding=1)
        self.middle, self.head = middle, nn.Linear(4 * 6 * 6, 3)

    def forward(self, x):
        return self.head(self.middle(self.first(x), self.second.weight).tanh().flatten(1))


class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm2d(4, track_running_stats=False)

    def forward(self, x, weight):
        return self.norm(x)


def _warp(x, weight):
    grid = F.affine_grid(weight[0, :2, 0].expand(len(x), 2, 3), list(x.shape), align_corners=False)
    return F.grid_sample(x, grid, align_corners=False)


aten = torch.ops.aten
MIDDLES = {
    "scripted module": lambda: torch.jit.script(Norm()),
    "scripted function": lambda: torch.jit.script(_convolve_and_norm),
    "aten.conv2d": lambda: lambda x, w: aten.conv2d.default(x, w, None, [1, 1], [1, 1]),
    "aten.convolution": lambda: (
        lambda x, w: aten.convolution(x, w, None, [1, 1], [1, 1], [1, 1], False, [0, 0], 1)
    ),
    "grid_sample": lambda: _warp,
    "grid_sample of a shared image": lambda: (
        lambda x, w: x * _warp(torch.arange(x.numel()).to(x).view(x.shape).sin(), w)
    ),
    "grid_sample on a shared grid": lambda: (
        lambda x, w: _warp(x, torch.arange(w.numel()).to(w).view(w.shape).sin())
    ),
}


@pytest.mark.parametrize("examples", [1, 3])
@pytest.mark.parametrize(
    "middle",
    [pytest.param(name, marks=pytest.mark.torchscript if "scripted" in name else ()) for name in MIDDLES],
)
def test_batched_tasks_give_the_plain_loops_gradient(middle, examples):
    torch.manual_seed(0)
    model = Net(MIDDLES[middle]()).double()
    support, query = (
        (torch.randn(3, examples, 2, 6, 6).double(), torch.randint(3, (3, examples))) for _ in range(2)
    )

    def gradient(tasks_per_batch):
        model.zero_grad()
        with maml.Policy() as policy:
            maml.meta_backward(
                model, F.cross_entropy, support, query, lr=0.1, tasks_per_batch=tasks_per_batch
            )
        assert f"{tasks_per_batch} per kernel call" in str(policy.report())
        return [parameter.grad for parameter in model.parameters()]

    torch.testing.assert_close(gradient(3), gradient(1))
