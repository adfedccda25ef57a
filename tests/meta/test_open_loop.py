"""Batches and rates per step, a user's rule, start and choice of parameters, against a loop written out."""

import random
from copy import deepcopy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call

import maml
from maml.meta.engine import memory, schedule
from maml.meta.engine.memory import BatchPlan
from tests.support.live_bytes import LiveBytes
from tests.support.meta_oracle import (
    TOLERANCE,
    assert_batched,
    batching,
    check_finite_differences,
    mse,
    per_task,
    regression_tasks,
    snapshot,
)

SHAPE = (2, 3, 3)
PLANS = {
    "batched": lambda steps: BatchPlan(2, steps),
    "recomputed": lambda steps: BatchPlan(2, 1),
    "nested": lambda steps: BatchPlan(2, 0, nested=True),
    "alone": lambda steps: BatchPlan(1, 0, nested=True),
}


def network(*middle):
    return nn.Sequential(nn.Conv2d(2, 3, 2), *middle, nn.Tanh(), nn.Flatten(), nn.Linear(12, 2))


def draw(count=4):
    return torch.randn(count, *SHAPE), torch.randn(count, 2)


def memory_remarks(policy):
    return [note.remark for note in policy.report().notes if note.subject.startswith("memory")]


class Plain:
    def init(self, params):
        return None

    def update(self, grads, state, params):
        return grads, state


class Learnt(nn.Module):
    """It has weights, a norm, a sum over a whole task, an integer, and writes to its state."""

    def __init__(self):
        super().__init__()
        self.gate = nn.Sequential(nn.Linear(3, 3), nn.LayerNorm(3), nn.Linear(3, 1))

    def init(self, params):
        return {"count": torch.tensor(0), "means": {name: 0.1 * p for name, p in params.items()}, "calls": 0}

    def update(self, grads, state, params):
        state["count"] += 1
        state["calls"] += 1
        size, directions = sum(g.square().sum() for g in grads.values()), {}
        for name, g in grads.items():
            mean = state["means"][name] = 0.5 * state["means"][name] + g
            gate = self.gate(torch.stack([g, mean, params[name]], -1))[..., 0].sigmoid()
            directions[name] = gate * mean * state["calls"] / (state["count"] + size)
        return directions, state


class FromSupport(nn.Module):
    """One weight is made from another, and from the others by way of the features."""

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.tensor(0.3))

    def forward(self, model, batch):
        weight = self.scale * batch[1].T @ model[:-1](batch[0])
        return {"3.weight": weight, "3.bias": -weight.square().sum(1)}


def written_out(model, batches, query, rates, rule=None, names=None, start=None, first_order=False):
    rule, weights = rule or Plain(), dict(model.named_parameters())
    weights |= start(model, batches[0]) if start else {}
    weights = {name: weight.clone() for name, weight in weights.items()}
    names = names or list(weights)
    state = rule.init({name: weights[name] for name in names})
    for (x, y), rate in zip(batches, rates, strict=True):
        moving = {name: weights[name] for name in names}
        loss = mse(functional_call(model, weights, x), y)
        grads = torch.autograd.grad(
            loss, list(moving.values()), create_graph=not first_order, retain_graph=True
        )
        directions, state = rule.update(dict(zip(names, grads, strict=True)), state, moving)
        weights |= {name: weights[name] - rate * directions[name] for name in names}
    return mse(functional_call(model, weights, query[0]), query[1])


def assert_gradient(loss, leaves):
    expected = torch.autograd.grad(loss, leaves, materialize_grads=True)
    assert any(gradient.abs().max() > 1e-4 for gradient in expected)
    actual = [torch.zeros_like(leaf) if leaf.grad is None else leaf.grad for leaf in leaves]
    torch.testing.assert_close(actual, list(expected), **TOLERANCE)


@pytest.fixture
def follow(monkeypatch):
    def follow(name):
        monkeypatch.setattr(schedule, "choose_plan", lambda _, loop, *rest: PLANS[name](loop.steps))

    return follow


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(24))
def test_any_mix_of_parts_gives_the_written_out_gradient(follow, seed):
    choose = random.Random(seed).choice
    steps, tasks, plan = choose([1, 2, 5, 10]), choose([1, 2, 3]), list(PLANS)[seed % 4]
    model, rule, start = network(), choose([None, Learnt()]), choose([None, FromSupport()])
    adapt, names = choose(
        [
            ("all", None),
            (["3.*"], ["3.weight", "3.bias"]),
            (["0", "*.bias"], ["0.weight", "0.bias", "3.bias"]),
        ]
    )
    sizes = [choose([1, 4]) for _ in range(steps)]
    batches, queries = [list(map(draw, sizes)) for _ in range(tasks)], [draw() for _ in range(tasks)]
    shift, log_rates = torch.zeros(2, requires_grad=True), torch.randn(steps).sub(3).requires_grad_()
    leaves = [shift, log_rates, *(p for part in (model, rule, start) if part for p in part.parameters())]

    def shifted():
        return [[(x, y + shift.exp()) for x, y in task] for task in batches]

    given = shifted()
    stacked = [tuple(map(torch.stack, zip(*step, strict=True))) for step in zip(*given, strict=True)]
    support = choose(
        [
            [maml.PerStep(task) for task in given],
            [maml.PerStep(task.__getitem__) for task in given],
            maml.PerStep(stacked),
        ]
    )
    lr = maml.PerStep(choose([log_rates.exp(), list(log_rates.exp()), lambda step: log_rates[step].exp()]))
    options = {"steps": steps, "lr": lr, "optimizer": rule, "adapt": adapt, "start": start}
    follow(plan)
    before = snapshot(model)
    with maml.Policy() as policy:
        result = maml.meta_backward(model, mse, support, queries, **options)
    assert_batched(policy)
    assert snapshot(model) == before
    assert any("one state in" in remark for remark in memory_remarks(policy)) == (steps > 3 and seed % 4 > 1)
    losses = torch.stack(
        [
            written_out(model, *task, log_rates.exp(), rule, names, start)
            for task in zip(shifted(), queries, strict=True)
        ]
    )
    torch.testing.assert_close(result.losses, losses, **TOLERANCE)
    torch.testing.assert_close(maml.meta_evaluate(model, mse, support, queries, **options).losses, losses)
    assert_gradient(losses.mean(), leaves)


@pytest.mark.parametrize("first_order", [False, True])
def test_adapt_takes_the_same_parts(first_order):
    model, rule, start, batches, query = network(), Learnt(), FromSupport(), [draw(), draw(1), draw()], draw()
    rates = [0.1, 0.2, {"0.weight": 0.05, "0.bias": 0.05}]
    options = {"optimizer": rule, "start": start, "adapt": "body", "first_order": first_order}
    fast = maml.adapt(model, mse, maml.PerStep(batches), steps=3, lr=maml.PerStep(rates), **options)
    mse(fast(query[0]), query[1]).backward()
    loss = written_out(
        model, batches, query, [0.1, 0.2, 0.05], rule, ["0.weight", "0.bias"], start, first_order
    )
    assert_gradient(loss, [p for part in (model, rule, start) for p in part.parameters()])


def test_a_learner_holds_learns_and_stores_its_own_parts():
    model, rule, start = network(), Learnt(), FromSupport()
    learner = maml.MetaLearner(model, "anil", optimizer=rule, start=start, inner_steps=2, inner_lr=0.1)
    batches, queries = [[draw(), draw()] for _ in range(2)], [draw(), draw()]
    learner.backward(mse, [maml.PerStep(task) for task in batches], queries)
    tasks = zip(batches, queries, strict=True)
    loss = (
        sum(written_out(model, *task, [0.1, 0.1], rule, ["3.weight", "3.bias"], start) for task in tasks) / 2
    )
    assert {"start.scale", "optimizer.gate.0.weight"} <= learner.learnt.state_dict().keys()
    assert_gradient(loss, list(learner.parameters()))


def test_the_head_alone_still_runs_the_body_once_after_a_start():
    model, start, (support, query) = network(), FromSupport(), regression_tasks(SHAPE)
    with maml.Policy() as policy:
        maml.MetaLearner(model, "anil", start=start, inner_steps=2, inner_lr=0.1).backward(
            mse, support, query
        )
    assert "ran once for all inner steps" in str(policy.report())
    tasks = zip(per_task(support), per_task(query), strict=True)
    loss = sum(
        written_out(model, [s, s], q, [0.1, 0.1], None, ["3.weight", "3.bias"], start) for s, q in tasks
    )
    assert_gradient(loss / 3, [*model.parameters(), start.scale])


@pytest.mark.slow
@pytest.mark.parametrize("plan", PLANS)
@pytest.mark.parametrize(("name", "momentum"), [("sgd", 0.0), ("sgd", 0.8), ("adam", None), ("adamw", None)])
def test_momentum_and_decay_are_learnt_even_from_zero(follow, plan, name, momentum):
    model, sets = network(), regression_tasks(SHAPE)
    held = {"weight_decay": torch.zeros(1)} | (
        {} if momentum is None else {"momentum": torch.tensor(momentum)}
    )

    def loss(function):
        optimizer = maml.InnerOptimizer(name, eps=0.1, **{key: 1 * value for key, value in held.items()})
        return function(model, mse, *sets, steps=5, lr=0.05, optimizer=optimizer).loss

    follow(plan)
    leaves = [value.requires_grad_() for value in held.values()]
    loss(maml.meta_backward)
    for leaf in leaves:
        check_finite_differences(lambda: loss(maml.meta_evaluate), [leaf])


@pytest.mark.parametrize("plan", PLANS)
def test_a_weight_without_a_direction_stays_as_with_one_of_zeros(follow, plan):
    class Alternating:
        def __init__(self, zeros):
            self.zeros = zeros

        def init(self, params):
            return 0

        def update(self, grads, state, params):
            moving = {name: g for name, g in grads.items() if name.startswith("03"[state % 2])}
            return {name: 0 * g for name, g in grads.items() if self.zeros} | moving, state + 1

    follow(plan)
    model, batch, query = network(), draw(), draw()
    maml.meta_backward(model, mse, [batch] * 2, [query] * 2, steps=4, lr=0.2, optimizer=Alternating(False))
    loss = written_out(model, [batch] * 4, query, [0.2] * 4, Alternating(True))
    fast = maml.adapt(model, mse, batch, steps=4, lr=0.2, optimizer=Alternating(False))
    torch.testing.assert_close(mse(fast(query[0]), query[1]), loss, **TOLERANCE)
    assert_gradient(loss, list(model.parameters()))


def test_a_rate_that_does_not_repeat_keeps_every_graph(follow):
    follow("recomputed")
    model, batch, query, rates = network(), draw(), draw(), []

    def scheduler(step):
        rates.append(0.2 * 0.9 ** len(rates))
        return rates[-1]

    with pytest.warns(maml.PolicyWarning, match="took another step"):
        maml.meta_backward(model, mse, [batch], [query], steps=3, lr=maml.PerStep(scheduler))
    assert_gradient(written_out(model, [batch] * 3, query, rates[-3:]), list(model.parameters()))


@pytest.mark.filterwarnings("ignore:.*torch.jit.*:FutureWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("wrap", [lambda layer: layer, torch.jit.script], ids=["plain", "scripted"])
def test_a_learners_start_has_no_dropout_in_an_evaluation_and_keeps_no_statistics(wrap):
    class Encoder(nn.Sequential):
        def forward(self, model, batch):
            return {"3.bias": super().forward(batch[1]).square().mean(0)}

    start, sets = Encoder(nn.BatchNorm1d(2), wrap(nn.Dropout(0.5))), regression_tasks(SHAPE)
    learner = maml.MetaLearner(network(), start=start)
    before = snapshot(start)
    learner.backward(mse, *sets)
    loss = learner.evaluate(mse, *sets).loss
    assert snapshot(start) == before
    assert loss == learner.evaluate(mse, *sets).loss == learner.eval().evaluate(mse, *sets).loss


def test_a_learner_trains_a_momentum_that_is_a_parameter():
    momentum, model, sets = nn.Parameter(torch.tensor(0.5)), network(), regression_tasks(SHAPE)
    learner = maml.MetaLearner(model, optimizer=maml.InnerOptimizer(momentum=momentum), inner_steps=3)
    learner.backward(mse, *sets)
    assert dict(learner.named_parameters())["learnt.momentum"] is momentum
    check_finite_differences(lambda: learner.evaluate(mse, *sets).loss, [momentum])
    with pytest.raises(maml.UserError, match=r"must be an nn\.Parameter"):
        maml.MetaLearner(model, optimizer=maml.InnerOptimizer(momentum=momentum.sigmoid()))


def test_a_rule_may_build_on_the_built_in_one():
    class Doubled(maml.InnerOptimizer):
        def update(self, grads, state, params):
            directions, state = super().update(grads, state, params)
            return {name: 2 * direction for name, direction in directions.items()}, state

    model, sets = network(), regression_tasks(SHAPE)
    own, built_in = (
        maml.meta_evaluate(
            model, mse, *sets, steps=3, lr=lr, optimizer=kind("adam", clip_norm=0.1)
        ).step_losses
        for kind, lr in ((Doubled, 0.01), (maml.InnerOptimizer, 0.02))
    )
    torch.testing.assert_close(own, built_in, **TOLERANCE)


def test_a_rule_that_reads_values_runs_task_by_task():
    class Branching(Plain):
        def update(self, grads, state, params):
            return {name: g if g.norm() < 0.5 else g / 2 for name, g in grads.items()}, state

    model, (support, query) = network(), regression_tasks(SHAPE)
    with pytest.warns(maml.PolicyWarning, match="one at a time"):
        maml.meta_backward(model, mse, support, query, lr=0.1, optimizer=Branching())
    tasks = zip(per_task(support), per_task(query), strict=True)
    assert_gradient(
        sum(written_out(model, [s], q, [0.1], Branching()) for s, q in tasks) / 3, [*model.parameters()]
    )


@pytest.mark.slow
def test_nested_steps_replay_adam_dropout_and_drawn_batches_exactly():
    model, (x, y), own, query = (
        network(nn.BatchNorm2d(3), nn.Dropout(0.3)),
        draw(20),
        torch.Generator(),
        draw(),
    )
    steps, results = memory.LONG_LOOP + 3, []

    def batch(step):
        rows = torch.randint(20, (4,), generator=own if step > 5 else None)
        return x[rows], y[rows]

    for budget in (None, float("inf")):
        torch.manual_seed(1), own.manual_seed(2), model.zero_grad()
        options = {"steps": steps, "lr": 1e-3, "optimizer": maml.InnerOptimizer("adam", eps=1e-3)}
        with maml.Policy(deterministic=True) as policy:
            result = maml.meta_backward(
                model, mse, [maml.PerStep(batch)], [query], memory_budget=budget, **options
            )
        assert memory_remarks(policy) == [
            f"recomputed {steps} of {steps} inner steps, from one state in 11"
        ] * (not budget)
        results.append(
            (result.support_losses, [p.grad for p in model.parameters()], torch.rand(1), own.get_state())
        )
    torch.testing.assert_close(*results, **TOLERANCE)


def test_memory_grows_with_the_root_of_the_steps_and_work_in_proportion(monkeypatch):
    monkeypatch.setattr(memory, "LONG_LOOP", 10)
    model, batch, peaks, calls = nn.Linear(100, 100), (torch.randn(2, 100), torch.randn(2, 100)), [], []

    def fetch(step):
        calls[-1] += 1
        return batch

    for steps in (16, 144):
        calls.append(0)
        with LiveBytes() as live:
            maml.meta_backward(model, mse, [maml.PerStep(fetch)], [batch], steps=steps, lr=0.01)
        peaks.append(live.peak)
        assert 3 * steps <= calls[-1] <= 3 * steps + 2
    assert peaks[1] < min(3 * peaks[0], 35 * model.weight.nbytes)


def test_a_function_that_does_not_repeat_keeps_every_graph(follow):
    follow("nested")
    drawn, model, query = [], network(), draw()

    def batch(step):
        drawn.append(tuple(tensor * random.Random(len(drawn)).random() for tensor in query))
        return drawn[-1]

    with pytest.warns(maml.PolicyWarning, match="kept every inner step's graph"):
        maml.meta_backward(model, mse, [maml.PerStep(batch)], [query], steps=5, lr=0.1)
    assert_gradient(written_out(model, drawn[-5:], query, [0.1] * 5), list(model.parameters()))


def test_tasks_whose_batches_differ_in_shape():
    model, batches, queries = (
        network(),
        [[draw(4), draw(2)], [draw(4), draw(3)], [draw(4), draw(2)]],
        [draw()] * 3,
    )
    with maml.Policy() as policy:
        listed = maml.meta_evaluate(model, mse, list(map(maml.PerStep, batches)), queries, steps=2)
    assert sorted(batching(policy)) == ["1 per kernel call", "2 per kernel call"]
    with pytest.warns(maml.PolicyWarning, match="differ in shape within a step"):
        called = maml.meta_evaluate(
            model, mse, [maml.PerStep(b.__getitem__) for b in batches], queries, steps=2
        )
    torch.testing.assert_close(listed.losses, called.losses, **TOLERANCE)


@pytest.mark.parametrize("algorithm", ["maml", "anil", "reptile", "imaml", "maml_pp", "meta_curvature"])
@pytest.mark.parametrize("batch_norm", ["transductive", "support"])
def test_every_algorithm_takes_a_batch_per_step(algorithm, batch_norm):
    first = maml.MetaLearner(network(nn.BatchNorm2d(3)), algorithm, inner_steps=2, batch_norm=batch_norm)
    second, (support, query) = deepcopy(first), regression_tasks(SHAPE)
    first.backward(mse, support, query)
    second.backward(mse, maml.PerStep([support] * 2), query)
    torch.testing.assert_close(*([p.grad for p in one.parameters()] for one in (first, second)), **TOLERANCE)
    one = per_task(support)[0]
    outputs = (first.adapt(mse, given, steps=2)(query[0][0]) for given in (one, maml.PerStep([one] * 2)))
    torch.testing.assert_close(*outputs)


@pytest.mark.parametrize("algorithm", ["maml", "reptile", "imaml", "maml_pp", "meta_sgd"])
def test_the_loss_of_a_learner_can_be_backpropagated(algorithm):
    first = maml.MetaLearner(network(nn.BatchNorm2d(3)), algorithm, inner_steps=2)
    second, ((x, y), query) = deepcopy(first), regression_tasks(SHAPE)
    shifts = [torch.zeros(2, requires_grad=True) for _ in range(2)]
    result = first.backward(mse, (x, y + shifts[0].exp()), query)
    loss = second.loss(mse, (x, y + shifts[1].exp()), query)
    assert all(p.grad is None for p in second.parameters())
    (3 * loss).backward()
    torch.testing.assert_close(loss, result.loss)
    torch.testing.assert_close(second.state_dict(), first.state_dict())
    pairs = list(zip([*first.parameters(), shifts[0]], [*second.parameters(), shifts[1]], strict=True))
    for ours, theirs in pairs:
        torch.testing.assert_close(theirs.grad, None if ours.grad is None else 3 * ours.grad, **TOLERANCE)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_loss_without_a_gradient_changes_nothing(mode):
    learner, sets = maml.MetaLearner(network(nn.BatchNorm2d(3)), "maml_pp"), regression_tasks(SHAPE)
    before = deepcopy(learner.state_dict())
    with mode():
        loss = learner.loss(mse, *sets)
    torch.testing.assert_close(learner.state_dict(), before)
    torch.testing.assert_close(loss, learner.loss(mse, *sets).detach())


def test_the_loss_has_no_second_derivative():
    learner = maml.MetaLearner(network())
    with pytest.raises(maml.UserError, match="no higher derivative"):
        torch.autograd.grad(
            learner.loss(mse, *regression_tasks(SHAPE)), learner.parameters(), create_graph=True
        )


@pytest.mark.parametrize(("limit", "batches"), [(None, 3), (3, 1)])
def test_an_objective_with_side_effects_is_called_once_a_pass(limit, batches):
    model, calls, (support, query) = network(), [], regression_tasks(SHAPE)

    def counted(model, batch):
        calls.append(None)
        return mse(model(batch[0]), batch[1])

    objective = maml.Objective(counted, side_effects=True)
    maml.meta_backward(model, objective, support, query, steps=2, lr=0.1, tasks_per_batch=limit)
    assert len(calls) == 3 * batches
    tasks = zip(per_task(support), per_task(query), strict=True)
    assert_gradient(
        sum(written_out(model, [s, s], q, [0.1, 0.1]) for s, q in tasks) / 3, [*model.parameters()]
    )


def test_an_objective_with_side_effects_is_not_tried_again():
    calls = []

    def reading(model, batch):
        calls.append(None)
        return model(batch[0]).mean() * batch[1].sum().item()

    with pytest.raises(RuntimeError, match="leave tasks_per_batch out"):
        maml.meta_backward(
            network(), maml.Objective(reading, side_effects=True), *regression_tasks(SHAPE), tasks_per_batch=2
        )
    assert len(calls) == 1


@pytest.mark.parametrize("wanted", [False, True])
def test_the_progress_bar(capsys, follow, wanted):
    follow("nested")
    model, sets = network(), regression_tasks(SHAPE)
    learner = maml.MetaLearner(model)
    for run in (
        lambda: maml.meta_backward(model, mse, *sets, steps=5, progress=wanted),
        lambda: maml.adapt(model, mse, draw(), steps=5, progress=wanted),
        lambda: learner.evaluate(mse, *sets, progress=wanted),
    ):
        run()
        shown = capsys.readouterr().err
        assert "100%" in shown if wanted else not shown


def test_patterns_reach_a_tied_parameter_by_either_name_and_skip_frozen_ones():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2), nn.Linear(2, 2))
    model[1].weight = model[0].weight
    model[2].bias.requires_grad_(False)
    assert maml.MetaLearner(model, adapt=["1.weight", "*.bias"]).adapting == ("0.weight", "0.bias", "1.bias")
    with pytest.raises(maml.UserError, match="only frozen"):
        maml.MetaLearner(model, adapt=["2.bias"])


class Returning(Plain):
    def __init__(self, result):
        self.update = lambda grads, state, params: result(grads)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"adapt": ["3.wieght"]}, "matches no parameter. The nearest is '3.weight'"),
        ({"adapt": "haed"}, "Did you mean head"),
        ({"adapt": []}, "a list of name patterns"),
        ({"lr": maml.PerStep([0.1])}, "lr is a PerStep of length 1, which is too short for 2"),
        ({"lr": maml.PerStep([0.1, float("nan")])}, "lr must be a finite number"),
        ({"lr": [0.1, 0.2]}, r"pass maml.PerStep\(rates\)"),
        ({"optimizer": Plain}, "Pass an instance"),
        ({"optimizer": Returning(lambda grads: grads)}, "must return a pair"),
        (
            {"optimizer": Returning(lambda grads: ({"3.bias": grads["0.bias"]}, None))},
            r"shape \(2,\), not \(3,\)",
        ),
        ({"optimizer": Returning(lambda grads: ({"bias": 0}, None))}, "which does not adapt"),
        ({"optimizer": Returning(lambda grads: (grads, object()))}, "state holds a object"),
        ({"start": lambda model, batch: {"3.bais": 0}}, "Did you mean '3.bias'"),
        ({"start": lambda model, batch: {"3.bias": torch.zeros(1)}}, r"shape \(2,\), not \(1,\)"),
        ({"start": lambda model, batch: None}, "must return a dict"),
        ({"support": [maml.PerStep([draw()])]}, "task 0 is a PerStep of length 1"),
        ({"support": [maml.PerStep([draw(0), draw(0)])]}, "in step 0 is empty"),
        ({"support": maml.PerStep([draw(), draw()])}, r"pass a list: \[PerStep"),
        ({"query": (maml.PerStep([draw(), draw()]), 0)}, "only stand for a whole query set"),
    ],
)
def test_mistakes(options, message):
    model = network()
    with pytest.raises(maml.UserError, match=message):
        maml.meta_backward(
            model, F.mse_loss, **{"support": [draw()], "query": [draw()], "steps": 2} | options
        )
    assert all(p.grad is None for p in model.parameters())


def test_mistakes_outside_a_call():
    with pytest.raises(maml.UserError, match="turn a DataLoader or an iterator into a list"):
        maml.PerStep(torch.utils.data.DataLoader([1, 2]))
    with pytest.raises(maml.UserError, match="momentum must be one number"):
        maml.InnerOptimizer(momentum=torch.zeros(2))
    with pytest.raises(maml.UserError, match="start needs estimator=unrolled"):
        maml.MetaLearner(network(), "imaml", start=FromSupport())
    with pytest.raises(maml.UserError, match="takes the place of inner_optimizer"):
        maml.MetaLearner(network(), optimizer=Plain(), inner_momentum=0.9)
    with maml.Policy(), pytest.warns(maml.PolicyWarning, match="only its first entry is used"):
        maml.adapt(network(), mse, maml.PerStep([draw(), draw()]))


def test_a_compiled_step_reads_new_batches():
    model, rule = network(), Learnt()

    def step(batches, query):
        return maml.meta_backward(model, mse, [batches], [query], steps=2, lr=0.1, optimizer=rule).loss

    compiled = maml.compile(step, backend="graph")
    with maml.Policy() as policy:
        for _ in range(5):
            batches, query = [draw(), draw()], draw()
            model.zero_grad(), rule.zero_grad()
            compiled(maml.PerStep(batches), query)
    assert "replayed" in str(policy.report())
    assert_gradient(
        written_out(model, batches, query, [0.1, 0.1], rule), [*model.parameters(), *rule.parameters()]
    )
