"""Each algorithm's meta-gradient, against finite differences or a closed form."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import maml
from maml import MetaLearner
from tests.support.meta_oracle import (
    FOR_REGRESSION,
    Wired,
    assert_batched,
    check_finite_differences,
    mse,
    regression_tasks,
)

EXACT = {"rtol": 1e-9, "atol": 1e-11}


def network():
    layers = nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.Tanh(), nn.Flatten(), nn.Linear(12, 2)
    return nn.Sequential(*layers)


def tasks():
    return regression_tasks((2, 4, 4))


def trained(model, algorithm, **settings):
    """A learner whose learnt parts have moved from their neutral start."""
    learner = MetaLearner(model, algorithm, **{"inner_lr": 0.1, "inner_steps": 3, **settings})
    with torch.no_grad():
        for parameter in learner.learnt.parameters():
            parameter += 0.03 * torch.randn_like(parameter)
    return learner


def gradients(module):
    return {name: parameter.grad for name, parameter in module.named_parameters()}


def descend(model, batch, steps, rate, pull=0.0):
    start = [p.detach().clone() for p in model.parameters()]
    for _ in range(steps):
        slopes = torch.autograd.grad(mse(model(batch[0]), batch[1]), list(model.parameters()))
        with torch.no_grad():
            for p, slope, anchor in zip(model.parameters(), slopes, start, strict=True):
                p -= rate * (slope + pull * (p - anchor))
    return model


UNROLLED = [
    *((name, {}) for name in ("maml", "anil", "boil", "meta_sgd", "meta_curvature")),
    ("maml", {"batch_norm": "support"}),
    ("anil", {"batch_norm": "support", "learn_lr": "layer"}),
    ("maml", {"proximal": 0.7, "inner_momentum": 0.5, "learn_curvature": True}),
    ("maml_pp", {"batch_norm": "transductive", "first_order_until": 0, "multi_step_until": 4}),
    ("anil", {"multi_step_until": 4}),
]


@pytest.mark.filterwarnings("ignore:.*memory_budget")
@pytest.mark.parametrize("how", ["batched", "recomputed", "one by one"])
@pytest.mark.parametrize(("algorithm", "settings"), UNROLLED, ids=str)
def test_unrolled_algorithms_match_finite_differences(algorithm, settings, how):
    learner, sets = trained(network(), algorithm, **settings), tasks()
    with maml.Policy("stock" if how == "one by one" else "auto") as policy:
        learner.backward(mse, *sets, step=3, memory_budget=1 if how == "recomputed" else None)
    if how == "batched":
        assert_batched(policy)
    assert ("recomputed 3 of 3" in str(policy.report())) == (how == "recomputed" and algorithm != "anil")
    # Halfway through the annealing, each earlier step has half of an equal share.
    shares = torch.tensor([0, 1, 1, 4] if "multi_step_until" in settings else [0, 0, 0, 6]) / 6
    mode = learner.recipe.batch_norm
    check_finite_differences(
        lambda: shares @ learner.evaluate(mse, *sets, steps=3, batch_norm=mode).step_losses.mean(1),
        list(learner.parameters()),
    )
    assert all(rate.grad.any() for name, rate in learner.learnt.rates.items() if name.endswith("weight"))


@pytest.mark.parametrize("algorithm", FOR_REGRESSION)
def test_adapt_equals_evaluate_and_the_model_stays_as_it_was(algorithm):
    model = nn.Sequential(nn.Dropout(0.5), *network())
    learner, (support, query) = trained(model, algorithm), tasks()
    with maml.Policy() as policy:
        learner.backward(mse, support, query)
    assert_batched(policy)
    before, attributes = copy.deepcopy(learner.state_dict()), [dict(vars(m)) for m in model.modules()]
    fast = learner.adapt(mse, (support[0][1], support[1][1]))
    torch.testing.assert_close(fast(query[0][1]), learner.evaluate(mse, support, query).outputs[1], **EXACT)
    moved = {name for name, p in model.named_parameters() if not torch.equal(p, fast.params[name])}
    layers = {"anil": "5", "boil": "12", "maml_pp": "15"}.get(algorithm, "125")
    assert {name[0] for name in moved} == set(layers)
    torch.testing.assert_close(learner.state_dict(), before, rtol=0, atol=0)
    assert [dict(vars(m)) for m in model.modules()] == attributes
    assert type(model[2].weight) is nn.Parameter


@pytest.mark.parametrize("algorithm", FOR_REGRESSION)
def test_a_step_runs_on_the_meta_device(algorithm):
    learner = MetaLearner(network().to("meta"), algorithm)
    result = learner.backward(mse, *((x.to("meta"), y.to("meta")) for x, y in tasks()))
    assert result.loss.is_meta
    assert all(parameter.grad.is_meta for parameter in learner.parameters())


def test_first_order_is_the_query_gradient_at_the_adapted_weights_until_the_switch():
    model, (support, query) = network(), tasks()
    adapted = [descend(copy.deepcopy(model), batch, 3, 0.1) for batch in zip(*support, strict=True)]
    for each, x, y in zip(adapted, *query, strict=True):
        mse(each(x), y).backward()
    expected = {name: sum(gradients(each)[name] for each in adapted) / 3 for name in gradients(model)}
    trained(model, "fomaml").backward(mse, support, query)
    torch.testing.assert_close(gradients(model), expected, **EXACT)
    learner = trained(model, "maml", first_order_until=2)
    for is_first_order in (True, True, False):
        model.zero_grad()
        learner.backward(mse, support, query)
        assert torch.allclose(model[0].weight.grad, expected["0.weight"]) == is_first_order


def test_reptile_moves_towards_the_adapted_weights():
    model, (support, query) = network(), tasks()
    result = trained(model, "reptile").backward(mse, support, query)
    expected = {name: p.detach().clone() for name, p in model.named_parameters()}
    for task in range(3):
        first, second = ((x[task], y[task]) for x, y in (support, query))
        adapted = descend(copy.deepcopy(model), first, 2, 0.1)
        torch.testing.assert_close(result.outputs[task], adapted(second[0]), **EXACT)
        for name, p in descend(adapted, second, 1, 0.1).named_parameters():
            expected[name] -= p.detach() / 3
    torch.testing.assert_close(gradients(model), expected, **EXACT)


@pytest.mark.parametrize("route", ["auto", "stock"])
@pytest.mark.parametrize("adapt", ["all", "head"])
def test_imaml_gives_the_exact_implicit_gradient_of_a_quadratic(adapt, route):
    """Least squares in the last layer, on features that a layer before it may give."""
    body = nn.Sequential(nn.Linear(3, 3), nn.Tanh()) if adapt == "head" else nn.Identity()
    model, pull = nn.Sequential(body, nn.Linear(3, 2, bias=False)), 2.0
    support, query = regression_tasks((3,))
    losses = []
    for xs, ys, xq, yq in zip(*support, *query, strict=True):
        features, scale = body(xs), 2 / ys.numel()
        matrix = scale * features.T @ features + pull * torch.eye(3)
        best = torch.linalg.solve(matrix, scale * features.T @ ys + pull * model[1].weight.T)
        losses.append(mse(body(xq) @ best, yq))
    expected = torch.autograd.grad(sum(losses) / 3, list(model.parameters()))
    settings = {"proximal": pull, "inner_lr": 0.2, "inner_steps": 60, "cg_steps": 8, "adapt": adapt}
    with maml.Policy(route):
        MetaLearner(model, "imaml", **settings).backward(mse, support, query)
    torch.testing.assert_close([p.grad for p in model.parameters()], list(expected), rtol=1e-8, atol=1e-10)


def test_imaml_on_a_concave_loss_says_so_and_takes_the_first_order_gradient():
    model, (support, query) = nn.Linear(1, 1, bias=False), [(torch.ones(2, 1, 1), torch.zeros(2, 1, 1))] * 2
    learner = MetaLearner(model, "imaml", inner_lr=0.0, proximal=1.0)
    with maml.Policy() as policy:
        learner.backward(lambda out, y: -mse(out, y), support, query, query_loss_fn=mse)
    torch.testing.assert_close(model.weight.grad, 2 * model.weight.detach())
    assert "negative curvature" in str(policy.report())


def test_meta_curvature_multiplies_along_each_axis():
    model, (x, y) = nn.Conv2d(2, 3, 2), (torch.randn(4, 2, 2, 2), torch.randn(4, 3, 1, 1))
    learner = trained(model, "meta_curvature")
    slope, bias_slope = torch.autograd.grad(mse(model(x), y), list(model.parameters()))
    step = torch.einsum("ao,bi,ck,oik->abc", *learner.learnt.factors("weight"), slope.flatten(2))
    expected = (
        model.weight - 0.1 * step.view_as(slope),
        model.bias - 0.1 * learner.learnt.factors("bias")[0] * bias_slope,
    )
    torch.testing.assert_close(tuple(learner.adapt(mse, (x, y), steps=1).params.values()), expected, **EXACT)


def test_maml_pp_uses_each_steps_own_rate_scale_and_statistics():
    model, (support, query) = network(), tasks()
    learner = trained(model, "maml_pp", inner_steps=2)
    tables = learner.learnt.norm("1")

    def by_hand(task, steps):
        """The queries' outputs, and the norm's input in each pass of training."""
        stock, inputs = copy.deepcopy(model), []

        def run(x, step, *statistics):
            inputs.append(stock[0](x))
            scale, shift = stock[1].weight + tables.weight[step], stock[1].bias + tables.bias[step]
            return stock[2:](F.batch_norm(inputs[-1], *statistics, scale, shift, statistics[0] is None))

        for step in range(steps):
            moving = {name: p for name, p in stock.named_parameters() if name[0] != "1"}
            loss = mse(run(support[0][task], min(step, 2), None, None), support[1][task])
            for (name, p), slope in zip(
                moving.items(), torch.autograd.grad(loss, list(moving.values())), strict=True
            ):
                p.data = p.data - learner.learnt.rate(name, 0)[min(step, 1)] * slope
        return run(query[0][task], 2, tables.mean[2], tables.var[2]), inputs

    inputs = [by_hand(task, 2)[1] for task in range(3)]
    learner.backward(mse, support, query)
    for step in range(3):
        var, mean = (
            torch.stack(v).mean(0)
            for v in zip(*(torch.var_mean(x[step], (0, 2, 3)) for x in inputs), strict=True)
        )
        torch.testing.assert_close(
            (tables.mean[step], tables.var[step]), (0.1 * mean, 0.9 + 0.1 * var), **EXACT
        )
    assert tables.weight.grad[-1].any()
    torch.testing.assert_close(
        learner.evaluate(mse, support, query, steps=4).outputs[2], by_hand(2, 4)[0], **EXACT
    )


def test_the_multi_step_weights_anneal_as_published():
    recipe = MetaLearner(network(), "maml_pp", inner_steps=5, multi_step_until=100).recipe
    assert [recipe.earlier_weights(step)[:1] for step in (1, 51, 100, 101)] == [(0.2,), (0.1,), (0.006,), ()]


@pytest.mark.parametrize("algorithm", ["maml", "anil", "reptile", "imaml"])
@pytest.mark.parametrize(
    ("mode", "independent"), [("transductive", False), ("support", True), ("running", True)]
)
def test_whether_a_query_depends_on_the_others(algorithm, mode, independent):
    learner, (support, (x, y)) = trained(network().eval(), algorithm, batch_norm=mode), tasks()
    learner.backward(mse, support, (x, y))
    together, alone = (
        learner.evaluate(mse, support, (x[:, :n], y[:, :n]), batch_norm=mode).outputs[:, 0] for n in (3, 1)
    )
    assert torch.allclose(together, alone, **EXACT) == independent


def test_support_statistics_are_those_of_the_support_set():
    model, (support, query) = network(), tasks()
    outputs = MetaLearner(model, batch_norm="support").evaluate(mse, support, query, steps=0).outputs
    stock = copy.deepcopy(model).eval()
    with torch.no_grad():
        stock[1].running_var, stock[1].running_mean = torch.var_mean(
            stock[0](support[0][2]), (0, 2, 3), correction=0
        )
    torch.testing.assert_close(outputs[2], stock(query[0][2]), **EXACT)


def last(model, x):
    return model.head(model.body(x))


@pytest.mark.parametrize(
    ("wiring", "passes"),
    [
        (last, 2),
        (lambda m, x: last(m, x) / 2, 6),
        (lambda m, x: last(m, x).div_(2), 6),
        (lambda m, x: m.head(m.body(x) * m.head.weight[0]), 6),
    ],
    ids=["last", "scaled", "scaled in place", "tied"],
)
def test_anil_runs_the_body_once_where_that_is_right(wiring, passes):
    model, sets = Wired(wiring, body=network()[:-1], head=nn.Linear(12, 2)), tasks()
    rates = {name: 0.1 * name.startswith("head") for name, _ in model.named_parameters()}
    maml.meta_backward(model, mse, *sets, steps=5, lr=rates)
    expected = gradients(model)
    model.zero_grad()
    with maml.Policy() as policy:
        trained(model, "anil", inner_steps=5).backward(mse, *sets)
    torch.testing.assert_close(gradients(model), expected, **EXACT)
    assert sum(row.calls for row in policy.report().rows if row.direction == "forward") == passes
    assert ("ran once" in str(policy.report())) == (passes == 2)
    assert not model.head._forward_hooks


def test_a_functional_norm_cannot_leak_in_silence():
    model = Wired(lambda m, x: m.head(F.batch_norm(x, None, None, training=True)), head=nn.Linear(3, 2))
    support, (x, y) = regression_tasks((3,))
    with pytest.raises(maml.UserError, match="Use batch_norm=support"):
        MetaLearner(model, batch_norm="running").evaluate(mse, support, (x, y))
    learner = MetaLearner(model, batch_norm="support")
    together, alone = (learner.evaluate(mse, support, (x[:, :n], y[:, :n])).outputs[:, 0] for n in (3, 1))
    torch.testing.assert_close(together, alone, **EXACT)


@pytest.mark.parametrize(
    ("algorithm", "settings", "message"),
    [
        ("maml++", {}, "Did you mean maml"),
        ("maml", {"inner_step": 2}, "Did you mean inner_steps"),
        ("anil", {"head": "40"}, "Did you mean '[04]'"),
        ("reptile", {"learn_lr": "weight"}, "needs estimator=unrolled"),
        ("imaml", {"proximal": 0}, "above 0"),
        ("maml", {"inner_lr": float("nan")}, "inner_lr must be"),
    ],
)
def test_a_bad_setting_is_named(algorithm, settings, message):
    with pytest.raises(maml.UserError, match=message):
        MetaLearner(network(), algorithm, **settings)
