"""Inner optimisers against `torch.optim`, and their meta-gradients against finite differences."""

import copy
from functools import partial

import pytest
import torch
from torch import nn, optim

import maml
from maml import InnerOptimizer
from tests.support.meta_oracle import assert_batched, check_finite_differences, mse, regression_tasks

CASES = {
    "momentum": (
        InnerOptimizer(momentum=0.8, weight_decay=0.1),
        partial(optim.SGD, momentum=0.8, weight_decay=0.1),
    ),
    "adam": (
        InnerOptimizer("adam", betas=(0.7, 0.9), eps=1e-3, weight_decay=0.1),
        partial(optim.Adam, betas=(0.7, 0.9), eps=1e-3, weight_decay=0.1),
    ),
    "adamw": (InnerOptimizer("adamw", weight_decay=0.3), partial(optim.AdamW, weight_decay=0.3)),
    "clipped norm": (InnerOptimizer(momentum=0.5, clip_norm=0.2), partial(optim.SGD, momentum=0.5)),
    "clipped twice": (InnerOptimizer("adam", clip_norm=0.5, clip_value=0.05), optim.Adam),
}
each_case = pytest.mark.parametrize(("ours", "theirs"), CASES.values(), ids=CASES)


def network():
    model = nn.Sequential(nn.Conv2d(2, 3, 3), nn.Tanh(), nn.Flatten(), nn.Linear(12, 2))
    model.register_parameter("unused", nn.Parameter(torch.ones(2)))
    return model


@each_case
def test_every_step_is_that_of_torch_optim(ours, theirs):
    model, (support, query) = network(), regression_tasks((2, 4, 4))
    with maml.Policy() as policy:
        scores = maml.meta_evaluate(model, mse, support, query, steps=4, lr=0.05, optimizer=ours)
    assert_batched(policy)
    for task, (x, y) in enumerate(zip(*support, strict=True)):
        stock = copy.deepcopy(model)
        optimizer = theirs(stock.parameters(), lr=0.05)
        for step in range(1, 5):
            optimizer.zero_grad()
            mse(stock(x), y).backward()
            if ours.clip_norm:
                assert (
                    nn.utils.clip_grad_norm_(stock.parameters(), ours.clip_norm) > ours.clip_norm or step > 1
                )
            if ours.clip_value:
                nn.utils.clip_grad_value_(stock.parameters(), ours.clip_value)
            optimizer.step()
            fast = maml.adapt(model, mse, (x, y), steps=step, lr=0.05, optimizer=ours)
            torch.testing.assert_close(fast.params, dict(stock.named_parameters()), rtol=0, atol=1e-12)
            torch.testing.assert_close(
                scores.step_outputs[step][task], stock(query[0][task]), rtol=0, atol=1e-11
            )


@each_case
@pytest.mark.parametrize("budget", [None, 1])
@pytest.mark.filterwarnings("ignore:.*memory_budget")
def test_the_meta_gradient_matches_finite_differences(ours, theirs, budget):
    model, sets, lr = network(), regression_tasks((2, 4, 4)), torch.tensor(0.05, requires_grad=True)
    settings = {"steps": 3, "lr": lr, "optimizer": ours}
    with maml.Policy() as policy:
        maml.meta_backward(model, mse, *sets, memory_budget=budget, **settings)
    assert ("recomputed 3 of 3" in str(policy.report())) == bool(budget)
    leaves = [*model.parameters(), lr]
    check_finite_differences(
        lambda: maml.meta_evaluate(model, mse, *sets, **settings).loss, leaves, step=1e-6
    )


@each_case
@pytest.mark.parametrize("scale", [0, 1e-30])
def test_a_vanishing_gradient_gives_no_nan(ours, theirs, scale):
    model, (support, query) = (
        network().float(),
        ((x.float(), y.float()) for x, y in regression_tasks((2, 4, 4))),
    )
    settings = {"steps": 2, "lr": 0.05, "optimizer": ours, "query_loss_fn": mse}
    maml.meta_backward(model, lambda output, y: scale * mse(output, y), support, query, **settings)
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())
    assert model[0].weight.grad.any()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"name": "rmsprop"}, "sgd, adam, adamw"),
        ({"momentum": 1}, "below 1"),
        ({"name": "adam", "momentum": 0.9}, "has no momentum"),
        ({"clip_norm": float("nan")}, "clip_norm"),
        ({"betas": 0.9}, "two numbers"),
    ],
)
def test_a_bad_setting_is_named(settings, message):
    with pytest.raises(maml.UserError, match=message):
        InnerOptimizer(**settings)


@pytest.mark.parametrize("case", ["momentum", "adam", "adamw"])
def test_init_and_update_called_by_hand_take_steps_that_are_those_of_torch_optim(case):
    ours, theirs = CASES[case]
    stock = nn.Parameter(torch.randn(3))
    optimizer, params = theirs([stock], lr=0.05), {"w": stock.detach().clone()}
    state = ours.init(params)
    for gradient in [torch.randn(3), None, torch.randn(3), torch.randn(3)]:
        directions, state = ours.update({} if gradient is None else {"w": gradient}, state, params)
        params = {"w": params["w"] - 0.05 * directions.get("w", 0)}
        stock.grad = gradient
        optimizer.step()
        torch.testing.assert_close(params["w"], stock.detach(), rtol=1e-12, atol=1e-12)
