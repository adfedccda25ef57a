"""Tasks that call `autograd.grad` themselves, against the loop over tasks."""

import random

import pytest
import torch
from torch import nn
from torch.autograd import grad

import maml
from tests.support.input_gradients import check_compiled, check_generated, network, residual
from tests.support.meta_oracle import (
    TOLERANCE,
    Wired,
    assert_batched,
    batching,
    check_finite_differences,
    check_meta_backward,
    mse,
    per_task,
    reference,
    regression_tasks,
    snapshot,
    trainable,
)

pytestmark = pytest.mark.filterwarnings("error::maml.PolicyWarning")


def slope(y, x, **settings):
    return grad(y.sum(), x, create_graph=True, **settings)[0]


def marked(x):
    return x.detach().requires_grad_()


@pytest.mark.parametrize("seed", range(60))
def test_generated_objectives(seed):
    check_generated(random.Random(seed), "cpu")


class ForceField(nn.Module):
    def __init__(self):
        super().__init__()
        self.pairs = nn.Sequential(nn.Linear(1, 6), nn.SiLU(), nn.Linear(6, 1))

    def forward(self, positions):
        first, second = torch.triu_indices(4, 4, 1)
        with torch.enable_grad():
            positions = marked(positions)
            distances = (positions[:, first] - positions[:, second]).norm(dim=-1, keepdim=True)
            return -slope(self.pairs(distances), positions)


def test_a_force_field_is_batched_in_training_and_evaluation():
    model, sets = ForceField(), [tuple(torch.randn(2, 3, n, 4, 3)) for n in (2, 3)]
    result, _ = check_meta_backward(model, mse, *sets, steps=2, lr=0.1)
    with maml.Policy() as policy, torch.inference_mode():
        scores = maml.meta_evaluate(model, mse, *sets, steps=2, lr=0.1)
    assert_batched(policy)
    torch.testing.assert_close(scores.losses, result.losses, **TOLERANCE)


@pytest.mark.parametrize("form", [tuple, per_task])
@pytest.mark.parametrize("limit", [None, 1])
def test_marking_the_batch_itself_gives_the_derivative_at_fixed_weights(form, limit):
    model, sets = network(), regression_tasks((2,))
    expected, _ = reference(model, maml.Objective(residual), *sets, steps=3, lr=0.1)
    loss = maml.Objective(lambda model, batch: residual(model, batch, torch.Tensor.requires_grad_))
    sets = list(map(form, sets))
    with maml.Policy() as policy:
        result = maml.meta_backward(model, loss, *sets, steps=3, lr=0.1, tasks_per_batch=limit)
    assert_batched(policy)
    torch.testing.assert_close(result.losses, expected, **TOLERANCE)
    assert not any(x.requires_grad for batches in sets for x, _ in per_task(batches))


@pytest.mark.parametrize("has_graph", [False, True])
def test_adapt_also_gives_the_derivative_at_fixed_weights(has_graph):
    model, (x, y) = network(), torch.randn(2, 4, 2)
    loss = maml.Objective(lambda model, batch: residual(model, batch, torch.Tensor.requires_grad_))
    found = maml.adapt(model, loss, (x.requires_grad_(has_graph), y), steps=3, lr=0.1)
    expected = maml.adapt(model, maml.Objective(residual), (x, y), steps=3, lr=0.1)
    torch.testing.assert_close(found.params, expected.params, **TOLERANCE)


@pytest.mark.parametrize("shared", [False, True])
def test_an_input_may_be_unmarked_after_its_gradient(shared):
    points = torch.randn(5, 2)

    @maml.Objective
    def loss(model, batch):
        forces = slope(model(x := marked(points if shared else batch[0])), x)
        return mse(model(batch[0]), batch[1]) + (forces * x.requires_grad_(False)).mean()

    check_meta_backward(network(), loss, *regression_tasks((2,)), steps=2, lr=0.1)


@pytest.mark.parametrize("held", ["buffer", "buffer in eval mode", "attribute", "parameter"])
def test_points_that_the_model_holds(held):
    def wiring(self, x):
        at = self.points.clone().requires_grad_()
        return self.net(x) + slope(self.net(at).square(), at).mean(0)

    model, points = Wired(wiring, net=network()).train("eval" not in held), torch.randn(5, 2)
    if "buffer" in held:
        model.register_buffer("points", points)
    else:
        model.points = nn.Parameter(points) if held == "parameter" else points
    before = snapshot(model)
    check_meta_backward(model, mse, *regression_tasks((2,)), steps=2, lr=0.1)
    assert snapshot(model) == before


def critic():
    layers = nn.Conv2d(1, 3, 3), nn.LeakyReLU(0.2), nn.MaxPool2d(2), nn.Conv2d(3, 3, 2), nn.Tanh()
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(3, 2))


@pytest.mark.parametrize("kind", ["r1", "r2", "two_sided", "one_sided"])
@pytest.mark.parametrize("shared", [False, True])
def test_gradient_penalty(kind, shared):
    fixed = torch.randn(3, 1, 6, 6)

    @maml.Objective
    def penalised(model, batch):
        x = fixed if shared else batch[0]  # Between equal samples, the random share has no effect.
        return mse(model(batch[0]), batch[1]) + maml.gradient_penalty(lambda x: 9 * model(x), x, x, kind=kind)

    check_meta_backward(critic(), penalised, *regression_tasks((1, 6, 6)), steps=2, lr=0.01)


@pytest.mark.parametrize("kind", ["two_sided", "dragan"])
def test_each_task_draws_its_own_points_for_a_penalty(kind):
    loss = maml.Objective(lambda model, x: maml.gradient_penalty(model, x[0], -x[0], kind=kind))
    model, same = network(), (torch.randn(4, 2).expand(3, 4, 2),)

    def run(function):
        torch.manual_seed(1)
        return function(model, loss, same, same, lr=0.1)

    with maml.Policy() as policy:
        assert len(run(maml.meta_backward).losses.unique()) == 3
    assert_batched(policy)
    kept = [p.grad.clone() for p in trainable(model)]

    def value():
        loss = run(maml.meta_backward).loss
        for parameter, gradient in zip(trainable(model), kept, strict=True):
            parameter.grad = gradient.clone()
        return loss

    check_finite_differences(value, trainable(model))


def test_a_penalty_in_float16_is_scaled_for_each_task():
    model, x = network().float(), torch.randn(3, 4, 2).float()
    sets = [(x, torch.tensor([1.0, 1e-4, 1e-6]).float())] * 2

    @maml.Objective
    def loss(model, batch):
        with torch.autocast("cpu", torch.float16):
            return maml.gradient_penalty(lambda x: model(x).float() * batch[1], batch[0], kind="r1")

    with maml.Policy() as policy:
        result = maml.meta_backward(model, loss, *sets, lr=0.01)
    assert_batched(policy)
    torch.testing.assert_close(result.losses, reference(model, loss, *sets, lr=0.01)[0], rtol=0.02, atol=0)


def test_a_batched_penalty_warns_of_batch_norm():
    model = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3), nn.Tanh(), nn.Linear(3, 1))
    loss = maml.Objective(lambda model, batch: maml.gradient_penalty(model, batch[0], kind="r1"))
    with pytest.warns(maml.PolicyWarning, match="couples its samples"), maml.Policy() as policy:
        maml.meta_backward(model, loss, *regression_tasks((2,)), lr=0.01)
    assert_batched(policy)


def in_an_activation(model, x):
    hidden = model[:2](x)
    return slope(model[2:](hidden), hidden)


def in_the_weights(model, x):
    return slope(model(x).sin(), model[0].weight)


def by_jacobian(model, x):
    return torch.autograd.functional.jacobian(model, x[:1], create_graph=True)


def without_a_graph(model, x):
    return grad(model(x := marked(x)).sum(), x)[0]


@pytest.mark.parametrize("term", [in_an_activation, in_the_weights, by_jacobian, without_a_graph])
def test_other_gradients_of_a_convolutional_network(term):
    loss = maml.Objective(lambda m, batch: mse(m(batch[0]), batch[1]) + term(m, batch[0]).square().sum())
    check_meta_backward(critic(), loss, *regression_tasks((1, 6, 6)), steps=2, lr=0.01)


def test_a_vjp_of_torch_func_is_still_batched():
    loss = maml.Objective(lambda m, batch: torch.func.vjp(m, batch[0])[1](batch[1])[0].square().mean())
    check_meta_backward(network(), loss, *regression_tasks((2,)), lr=0.1)


def by_backward(model, x, points):
    model(x := marked(x)).sum().backward(inputs=[x])
    return x.grad


def with_batched_seeds(model, x, points):
    y = model(x := marked(x)).sum(0)
    return grad(y, x, torch.eye(2), create_graph=True, is_grads_batched=True)[0]


def with_a_hook(model, x, points):
    (at := marked(points)).register_hook(torch.tanh)
    return slope(model(at), at)


def never_marked(model, x, points):
    return slope(model(points), points)


def in_a_variable(model, x, points):
    return slope(model(x := torch.autograd.Variable(x, requires_grad=True)), x)


def marked_in_each_pass(model, x, points):
    return slope(model(points.requires_grad_()), points)


def read_before_marking(model, x, points):
    at = 2 * points
    return slope(model(at) * model(at.requires_grad_()), at)


def marked_twice(model, x, points):
    first = model(at := marked(points))
    return slope(first * model(at.requires_grad_(False).requires_grad_()), at)


def written_after_marking(model, x, points):
    at = marked(points.clone())
    with torch.no_grad():
        at += 1
    return slope(model(at), at)


def freshly_seeded(model, x, points):
    return maml.gradient_penalty(model, x, -x, generator=torch.Generator().manual_seed(0))


def under_its_own_policy(model, x, points):
    with maml.Policy():
        return slope(model(x := marked(x)), x)


@pytest.mark.parametrize(
    ("term", "reason"),
    [
        (by_backward, r"calls backward\(\)"),
        (with_batched_seeds, "is_grads_batched"),
        (with_a_hook, "hook"),
        (never_marked, "has not marked; take it in x.detach"),
        (in_a_variable, "Variable"),
        (marked_in_each_pass, "earlier pass"),
        (read_before_marking, "has also read"),
        (marked_twice, "has also read"),
        (written_after_marking, "writes in place to an input"),
        (freshly_seeded, "just seeded"),
        (under_its_own_policy, "under a Policy"),
    ],
)
def test_what_cannot_be_shown_right_runs_one_task_at_a_time(term, reason):
    points = torch.randn(5, 2, requires_grad=True)
    loss = maml.Objective(lambda m, b: mse(m(b[0]), b[1]) + term(m, b[0], points).square().mean())
    with pytest.warns(maml.PolicyWarning, match=f"not batched: .*{reason}"):
        check_meta_backward(network(), loss, *regression_tasks((2,)), steps=2, lr=0.1, batched=False)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda y, x: grad(y, x), "only for scalar outputs"),
        (lambda y, x: grad(y, x, torch.ones(2)), "Mismatch in shape"),
        (lambda y, x: grad(y.sum(), marked(x)), "not have been used"),
    ],
)
def test_a_mistake_raises_pytorchs_own_error(mistake, message):
    loss = maml.Objective(lambda m, b: mistake(m(x := marked(b[0])), x)[0].sum() + m(x).sum())
    with pytest.raises(RuntimeError, match=message):
        maml.meta_backward(network(), loss, *regression_tasks((2,)))


def test_steps_are_recomputed_within_a_budget():
    model, sets, loss = network(), regression_tasks((2,)), maml.Objective(residual)
    expected = grad(reference(model, loss, *sets, steps=6, lr=0.05)[0].mean(), trainable(model))
    with pytest.warns(maml.PolicyWarning, match="memory_budget"), maml.Policy() as policy:
        maml.meta_backward(model, loss, *sets, steps=6, lr=0.05, tasks_per_batch=3, memory_budget=1)
    assert_batched(policy)
    assert any("recomputed" in note.remark for note in policy.report().notes)
    torch.testing.assert_close([p.grad for p in trainable(model)], list(expected), **TOLERANCE)


def kept_graphs(support_term, query_term, points, limit, route="auto"):
    """Whether a call over budget has kept every step's graph. Either way it must match the loop."""
    model, sets = network(), regression_tasks((2,))
    loss, query_loss = (
        maml.Objective(lambda m, b, term=term: mse(m(b[0]), b[1]) + term(m, b[0], points).square().mean())
        for term in (support_term, query_term)
    )
    settings = {"steps": 3, "lr": 0.1, "query_loss_fn": query_loss}
    losses = reference(model, loss, *sets, **settings)[0]
    expected = grad(losses.mean(), trainable(model), retain_graph=True)
    with pytest.warns(maml.PolicyWarning), maml.Policy(route) as policy:
        maml.meta_backward(model, loss, *sets, tasks_per_batch=limit, memory_budget=1, **settings)
    torch.testing.assert_close([p.grad for p in trainable(model)], list(expected), **TOLERANCE)
    return any("kept every inner step" in note.remark for note in policy.report().notes)


def only_read(model, x, points):
    return model(points)


def detached(model, x, points):
    return slope(model(at := marked(points)), at)


@pytest.mark.parametrize(("limit", "route"), [(1, "auto"), (3, "auto"), (1, "stock")])
@pytest.mark.parametrize("leaf", [True, False])
@pytest.mark.parametrize("in_query_alone", [False, True])
@pytest.mark.parametrize("term", [never_marked, marked_in_each_pass])
def test_a_gradient_at_a_held_tensor_does_not_depend_on_the_budget(term, in_query_alone, leaf, limit, route):
    points = torch.randn(5, 2, requires_grad=True)
    points = points if leaf else 2 * points
    assert kept_graphs(only_read if in_query_alone else term, term, points, limit, route)


@pytest.mark.parametrize("limit", [1, 3])
@pytest.mark.parametrize(
    "term", [detached, lambda m, x, _: in_an_activation(m, x), lambda m, x, _: in_the_weights(m, x)]
)
def test_a_gradient_at_a_tensor_of_the_pass_lets_steps_be_recomputed(term, limit):
    assert not kept_graphs(term, term, torch.randn(5, 2, requires_grad=True), limit)


@pytest.mark.parametrize(("points", "limit", "together"), [(50, None, 2), (3000, None, 1), (3000, 2, 2)])
def test_a_cpu_takes_large_tasks_one_at_a_time_unless_asked(points, limit, together):
    sets = [tuple(torch.randn(2, 2, points, 2))] * 2
    _, policy = check_meta_backward(network(), maml.Objective(residual), *sets, lr=0.1, limit=limit)
    assert batching(policy) == [f"{together} per kernel call"]


def test_a_compiled_step_is_batched_and_replayed():
    check_compiled("cpu")
