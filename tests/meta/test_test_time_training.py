"""A query for each step, adapting further and sharing frozen weights, against loops written out."""

import itertools
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call

import maml
from maml import PerStep
from maml.meta.engine import schedule
from maml.meta.engine.memory import BatchPlan
from tests.support.live_bytes import LiveBytes
from tests.support.meta_oracle import TOLERANCE, assert_batched, mse
from tests.support.replays import assert_like_eager, replays

STEPS, TASKS = 5, 3
PLANS = {
    "kept": BatchPlan(2, STEPS),
    "recomputed": BatchPlan(2, 2),
    "nested": BatchPlan(TASKS, 0, nested=True),
}


def network(*middle):
    return nn.Sequential(nn.Linear(3, 4), *middle, nn.Tanh(), nn.Linear(4, 2))


def draw(*tasks):
    return torch.randn(*tasks, 6, 3), torch.randn(*tasks, 6, 2)


def streams():
    return [[draw() for _ in range(STEPS + 1)] for _ in range(TASKS)]


def listed(tasks):
    return [PerStep(chunks[:-1]) for chunks in tasks], [PerStep(chunks[1:]) for chunks in tasks]


def stacked(tasks):
    chunks = [tuple(map(torch.stack, zip(*step, strict=True))) for step in zip(*tasks, strict=True)]
    return PerStep(chunks[:-1]), PerStep(lambda step: chunks[step + 1])


def mixed(tasks):
    return listed(tasks)[0], stacked(tasks)[1]


def loss_at(model, weights, batch):
    return mse(functional_call(model, weights, batch[0]), batch[1])


def descend(model, weights, batch, lr, names="", first_order=False):
    weights = {name: w.clone() for name, w in weights.items()}
    moving = {name: w for name, w in weights.items() if name.startswith(names)}
    loss = loss_at(model, weights, batch)
    slopes = torch.autograd.grad(loss, list(moving.values()), create_graph=not first_order)
    return weights | {name: w - lr * g for (name, w), g in zip(moving.items(), slopes, strict=True)}


def written_out(model, tasks, lr, **options):
    """The scores, with shape (steps, tasks)."""
    scores = []
    for chunks in tasks:
        weights = dict(model.named_parameters())
        for now, following in itertools.pairwise(chunks):
            weights = descend(model, weights, now, lr, **options)
            scores.append(loss_at(model, weights, following))
    return torch.stack(scores).view(len(tasks), -1).T


def assert_gradient(loss, leaves):
    leaves = list(leaves)
    torch.testing.assert_close([leaf.grad for leaf in leaves], torch.autograd.grad(loss, leaves), **TOLERANCE)


def assert_scores(result, scores):
    found = result.step_losses[-len(scores) :], result.losses, result.loss
    torch.testing.assert_close(found, (scores, scores.mean(0), scores.mean()), **TOLERANCE)


@pytest.mark.parametrize("first_order", [False, True])
@pytest.mark.parametrize("form", [listed, stacked, mixed])
@pytest.mark.parametrize("plan", PLANS)
def test_the_gradient_is_that_of_the_mean_score(plan, form, first_order, monkeypatch):
    monkeypatch.setattr(schedule, "choose_plan", lambda *_: PLANS[plan])
    model, tasks, lr = network(nn.LayerNorm(4)), streams(), torch.tensor(0.1, requires_grad=True)
    scored = tasks[1][2][1].requires_grad_()
    with maml.Policy() as policy:
        result = maml.meta_backward(model, mse, *form(tasks), steps=STEPS, lr=lr, first_order=first_order)
    assert_batched(policy)
    assert ("recomputed" in str(policy.report().notes)) == (plan != "kept")
    scores = written_out(model, tasks, lr, first_order=first_order)
    assert (len(result.step_losses), len(result.step_outputs)) == (STEPS, 1)
    assert_scores(result, scores)
    assert_gradient(scores.mean(), [*model.parameters(), lr, *[scored] * (form is listed)])


@pytest.mark.parametrize("form", [listed, stacked])
def test_an_evaluation_also_scores_the_first_query_before_adapting(form):
    model, tasks = network(), streams()
    result = maml.meta_evaluate(model, mse, *form(tasks), steps=STEPS, lr=0.1)
    assert_scores(result, written_out(model, tasks, 0.1))
    before = torch.stack([loss_at(model, {}, chunks[1]) for chunks in tasks])
    torch.testing.assert_close(result.step_losses[0], before, **TOLERANCE)
    assert len(result.step_outputs) == len(result.step_losses) == STEPS + 1


@pytest.mark.parametrize("algorithm", ["maml", "fomaml", "anil"])
def test_a_learner_takes_a_query_for_each_step_of_one_support_set(algorithm):
    model, (chunks, *_) = network(), streams()
    learner = maml.MetaLearner(model, algorithm, inner_steps=STEPS, test_inner_steps=STEPS, inner_lr=0.1)
    weights, scores, sets = dict(model.named_parameters()), [], ([chunks[0]], [PerStep(chunks[1:])])
    for query in chunks[1:]:
        weights = descend(model, weights, chunks[0], 0.1, "2" * (algorithm == "anil"), algorithm == "fomaml")
        scores.append(loss_at(model, weights, query))
    scores = torch.stack(scores)[:, None]
    assert_scores(learner.backward(mse, *sets), scores)
    assert_scores(learner.evaluate(mse, *sets), scores)
    with torch.no_grad():
        torch.testing.assert_close(learner.loss(mse, *sets), scores.mean(), **TOLERANCE)
    assert_gradient(scores.mean(), model.parameters())


def test_a_query_is_not_normalised_by_the_next_steps_support_set():
    learner, (chunks, *_) = maml.MetaLearner(network(nn.BatchNorm1d(4)), inner_lr=0.1), streams()
    result = learner.evaluate(mse, *listed([chunks]), steps=STEPS, batch_norm="support")
    fast = learner.adapt(mse, PerStep(chunks), steps=2, batch_norm="support")
    torch.testing.assert_close(result.step_outputs[2][0], fast(chunks[2][0]), **TOLERANCE)


@pytest.mark.parametrize("by_learner", [False, True])
@pytest.mark.parametrize(
    ("layer", "passes"), [(nn.BatchNorm1d, STEPS + 1), (lambda _: nn.Dropout(), 2 * STEPS)]
)
def test_a_score_and_the_next_step_share_a_pass_unless_it_draws(layer, passes, by_learner):
    model, (chunks, *_), calls, results = network(layer(4)), streams(), [], []
    model.register_forward_hook(lambda *_: calls.append(0))
    learner = maml.MetaLearner(model, inner_steps=STEPS)
    run = learner.backward if by_learner else partial(maml.meta_backward, model, steps=STEPS)
    for query in (lambda step: chunks[step + 1], chunks[1:], chunks[1:]):  # The last call needs no trial.
        torch.manual_seed(1), model.zero_grad(), calls.clear()
        result = run(mse, [PerStep(chunks)], [PerStep(query)])
        results.append((result.step_losses, [p.grad for p in model.parameters()]))
    assert len(calls) == passes
    torch.testing.assert_close(results[0], results[-1], **TOLERANCE)


def test_a_compiled_step_notices_queries_that_are_no_longer_the_next_support_sets():
    def scenario(wrap):
        model = network()
        step = wrap(lambda *sets: maml.meta_backward(model, mse, *map(PerStep, sets), steps=2, lr=0.1))

        def call(index):
            chunks = [draw(2) for _ in range(4)]
            return step(chunks[:2], chunks[1:3] if index < 4 else chunks[2:])

        return model, call

    assert replays(assert_like_eager(scenario))


def test_recomputing_repeats_dropout_and_drawn_queries():
    model, results = network(nn.Dropout(0.3)), []
    drawn = PerStep(lambda step: draw(1))
    for budget in (None, 1):
        torch.manual_seed(1), model.zero_grad()
        with maml.Policy(deterministic=True) as policy, pytest.warns() if budget else torch.enable_grad():
            result = maml.meta_backward(model, mse, drawn, drawn, steps=STEPS, lr=0.1, memory_budget=budget)
        assert (f"recomputed {STEPS} of" in str(policy.report().notes)) == bool(budget)
        results.append((result.step_losses, [p.grad for p in model.parameters()], torch.rand(1)))
    torch.testing.assert_close(*results, **TOLERANCE)


def test_queries_that_cannot_be_repeated_keep_their_graphs(monkeypatch):
    monkeypatch.setattr(schedule, "choose_plan", lambda *_: BatchPlan(1, 0))
    (x, y), calls = draw(), itertools.count()
    query = PerStep(lambda step: (x, y + next(calls)))
    with maml.Policy(), pytest.warns(maml.PolicyWarning, match="gave another loss when it was run again"):
        maml.meta_backward(network(), mse, [(x, y)], [query], steps=3, lr=0.1)


@pytest.mark.parametrize("first_order", [False, True])
def test_memory_stays_within_the_budget_as_the_steps_grow(first_order):
    model, peaks = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 64)), []
    batch = torch.randn(500, 4), torch.randn(500, 64)
    for steps in (16, 40):
        chunks, options = [PerStep([batch] * steps)], {"first_order": first_order, "memory_budget": 4e6}
        with LiveBytes() as live:
            maml.meta_backward(model, F.mse_loss, chunks, chunks, steps=steps, lr=0.01, **options)
        peaks.append(live.peak)
    assert peaks[1] < min(1.3 * peaks[0], 4e6)


@pytest.mark.parametrize("further", [False, True])
def test_a_compiled_step_reads_new_chunks(further):
    def scenario(wrap):
        model = network()

        def step(chunks):
            if further:
                fast = maml.adapt(maml.adapt(model, mse, chunks[0]), mse, chunks[1])
                return mse(fast(chunks[2][0]), chunks[2][1]).backward() or ()
            return maml.meta_backward(model, mse, PerStep(chunks[:-1]), PerStep(chunks[1:]), steps=2, lr=0.1)

        step = wrap(step)
        return model, lambda index: step([draw() if further else draw(2) for _ in range(3)])

    assert replays(assert_like_eager(scenario))


@pytest.mark.parametrize(
    ("settings", "query", "message"),
    [
        ({"inner_steps": 3}, lambda q: [q, q], "query set of task 0 is a PerStep of length 2"),
        ({}, lambda q: [q, draw()], "Only some tasks' queries"),
        ({}, lambda q: q, "there are 6 query sets but 2 tasks"),
        ({}, lambda q: [PerStep([draw(), draw(0)])] * 2, "query set of task 0 in step 1 is empty"),
        ({"algorithm": "reptile"}, lambda q: [q, q], "needs estimator=unrolled"),
        ({"algorithm": "imaml"}, lambda q: [q, q], "needs estimator=unrolled"),
        ({"algorithm": "maml_pp"}, lambda q: [q, q], "multi_step_until=0"),
        ({"algorithm": "protonet", "inner_steps": 0}, lambda q: [q, q], "needs at least one"),
    ],
)
def test_mistakes(settings, query, message):
    learner = maml.MetaLearner(network(), **{"inner_steps": 2} | settings)
    with maml.Policy("stock"), pytest.raises(maml.UserError, match=message):
        learner.backward(mse, [draw(), draw()], query(PerStep([draw(), draw()])))
    assert all(p.grad is None for p in learner.parameters())


@pytest.mark.parametrize("layers", [("", ""), ("0", "2"), ("2", "")])
def test_gradients_reach_the_original_weights_through_two_calls(layers):
    model, query = network(), draw()
    fast, weights = model, dict(model.named_parameters())
    for layer in layers:
        batch = draw()
        fast = maml.adapt(fast, mse, batch, lr=0.1, adapt=[layer + "*"])
        weights = descend(model, weights, batch, 0.1, layer)
    torch.testing.assert_close(fast.params, weights, **TOLERANCE)
    mse(fast(query[0]), query[1]).backward()
    assert_gradient(loss_at(model, weights, query), model.parameters())


class Counting(nn.Module):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return x * self.calls


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_adapting_further_carries_buffers_and_state_and_leaves_the_first_result_alone(dtype):
    model = network(nn.BatchNorm1d(4), Counting()).to(dtype)
    first, second = (tuple(t.to(dtype) for t in draw()) for _ in range(2))
    with torch.no_grad():
        whole = maml.adapt(model, mse, PerStep([first, second]), steps=2, lr=0.1)
        fast = maml.adapt(model, mse, first, lr=0.1)
        for _ in range(2):
            faster = maml.adapt(fast, mse, second, lr=0.1)
            torch.testing.assert_close((faster.params, faster.buffers), (whole.params, whole.buffers))
    assert faster.to_module()[2].calls == fast.to_module()[2].calls + 1
    assert model[2].calls == model[1].num_batches_tracked == 0


def test_a_learners_adapted_model_adapts_further():
    model, first, second = network(), draw(), draw()
    fast = maml.MetaLearner(model, inner_lr=0.1).adapt(mse, first, steps=1)
    whole = maml.adapt(model, mse, PerStep([first, second]), steps=2, lr=0.1)
    torch.testing.assert_close(maml.adapt(fast, mse, second, lr=0.1).params, whole.params, **TOLERANCE)


@pytest.mark.parametrize("by_learner", [False, True])
def test_only_frozen_weights_are_shared_and_only_on_request(by_learner):
    model, (x, y) = network(), draw()
    model[0].requires_grad_(False)

    def start(model, batch):
        return {"0.bias": batch[0].mean() + model[0].bias}

    def shared(module):
        own = {p.data_ptr() for p in model.parameters()}
        return [name for name, p in module.named_parameters() if p.data_ptr() in own]

    learner = maml.MetaLearner(model, start=start)
    fast = learner.adapt(mse, (x, y)) if by_learner else maml.adapt(model, mse, (x, y), start=start)
    module = fast.to_module(share_frozen=True)
    assert (shared(module), shared(fast.to_module())) == (["0.weight"], [])
    assert torch.equal(module(x), fast(x))
    module.float().requires_grad_()
    assert (model[0].weight.dtype, model[0].weight.requires_grad) == (torch.float64, False)
