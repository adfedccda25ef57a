"""Objectives that take a gradient in their input, for the CPU's tests and the GPU's."""

import torch
from torch import nn
from torch.autograd import grad

import maml
from tests.support.meta_oracle import (
    TOLERANCE,
    assert_batched,
    check_meta_backward,
    mse,
    per_task,
    reference,
    trainable,
)
from tests.support.replays import replays


def network(middle=nn.Tanh):
    return nn.Sequential(nn.Linear(2, 6), middle(), nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 2)).double()


def residual(model, batch, mark=lambda x: x.detach().requires_grad_()):
    x = mark(batch[0])
    (first,) = grad((u := model(x)).sum(), x, create_graph=True)
    return mse(grad(first[:, 0].sum(), x, create_graph=True)[0] + first + u, batch[1])


def _grid(x, **settings):
    return torch.linspace(-1, 1, x.numel(), dtype=x.dtype, device=x.device, **settings).view(x.shape)


def _by_statement(x):
    x.requires_grad_(True)
    return x


def _by_assignment(x):
    x.requires_grad = True
    return x


# Ways to make an input, from a task's own points or from those that all tasks share.
_INPUTS = [
    lambda x: x.detach().requires_grad_(),
    lambda x: _by_statement(x.clone()),
    lambda x: _by_assignment(x.detach().T.contiguous().T),
    lambda x: torch.zeros_like(x, requires_grad=True) + x,
    lambda x: _by_statement(_grid(x)),
    lambda x: _by_assignment(_grid(x)),
    lambda x: _grid(x, requires_grad=True),
    lambda x: torch.ones(x.shape, dtype=x.dtype, device=x.device, requires_grad=True),
]
# Each gives `outputs` and `grad_outputs`.
_SEEDS = [
    lambda u, y: (u.sum(), None),
    lambda u, y: (u.sin().mean().reshape(1, 1), None),
    lambda u, y: (u, torch.ones_like(u)),
    lambda u, y: (u, _grid(u)),
    lambda u, y: (u.T, [(u * y).T]),
    lambda u, y: ([u[:, 0], u.square().sum(), u], [y[:, 1], None, u.detach()]),
]
_LAYERS = [
    nn.Tanh,
    nn.GELU,
    nn.Softplus,
    lambda: nn.ELU(inplace=True),
    lambda: nn.Sequential(nn.GroupNorm(2, 6), nn.SiLU()),
    lambda: nn.Sequential(nn.BatchNorm1d(6).eval(), nn.Sigmoid()),
    lambda: nn.Sequential(nn.Unflatten(1, (2, 3)), nn.Conv1d(2, 2, 3, padding=1), nn.Tanh(), nn.Flatten()),
]


def _sets(device, tasks):
    return [tuple(torch.randn(2, tasks, n, 2, dtype=torch.float64).to(device)) for n in (4, 3)]


def check_generated(choices, device):
    """Compare one objective, which the `random.Random` `choices` puts together, with the loop over tasks."""
    makers, seeds = choices.choices(_INPUTS, k=3), choices.choices(_SEEDS, k=choices.randint(1, 2))
    unused = choices.choice([{}, {"allow_unused": True}, {"materialize_grads": True}])

    @maml.Objective
    def loss(model, batch):
        x, t, spare = (make(batch[0]) for make in makers)
        u = model(x * t.cos() + t)
        total = mse(u, batch[1])
        for seed in seeds:
            outputs, given = seed(u, batch[1])
            u_x, u_t, *rest = grad(outputs, [x, t, spare][: 3 if unused else 2], given, True, True, **unused)
            assert [g is None for g in rest] == ["allow_unused" in unused] * len(unused)
            u = u_x + 0.5 * u_t + sum(g for g in rest if g is not None)
            total = total + mse(u, batch[1])
        return total

    # Four tasks have as many points, so that a mix-up of the axes would raise no error.
    model, sets = network(choices.choice(_LAYERS)).to(device), _sets(device, choices.choice([2, 4]))
    leaves = [sets[0][1].requires_grad_()] if choices.random() < 0.3 else []
    sets = list(map(choices.choice([tuple, per_task]), sets))
    settings = {"steps": choices.randint(1, 2), "lr": 0.02, "first_order": choices.random() < 0.2}
    check_meta_backward(model, loss, *sets, leaves=() if settings["first_order"] else leaves, **settings)


def check_compiled(device):
    model, calls = network().to(device), []

    @maml.Objective
    def loss(model, batch):
        shared = residual(model, batch, lambda x: _by_statement(_grid(x)))
        return residual(model, batch) + shared + maml.gradient_penalty(model, batch[0], kind="r1")

    step = maml.compile(lambda *sets: maml.meta_backward(model, loss, *sets, lr=0.05).losses, backend="graph")
    with maml.Policy() as policy:
        for _ in range(5):
            sets = _sets(device, 3)
            model.zero_grad()
            calls.append((sets, step(*sets).clone(), [p.grad.clone() for p in trainable(model)]))
    assert_batched(policy)
    assert replays(policy) >= 2
    for sets, losses, gradients in calls:
        expected = reference(model, loss, *sets, lr=0.05)[0]
        torch.testing.assert_close(losses, expected, **TOLERANCE)
        torch.testing.assert_close(gradients, list(grad(expected.mean(), trainable(model))), **TOLERANCE)
