"""The budget, running out of memory, and the trial that measures a task."""

import gc
import random
import warnings
import weakref
from copy import deepcopy

import numpy as np
import pytest
import torch
from torch import nn

import maml
from maml import UserError
from maml.meta.algorithm.inner_loop import InnerLoop
from maml.meta.engine import memory
from maml.torch_private import transformed
from tests.support.live_bytes import LiveBytes
from tests.support.meta_oracle import (
    TOLERANCE,
    Wired,
    batching,
    mse,
    reference,
    regression_tasks,
    snapshot,
    trainable,
)

SHAPE = (2, 16, 16)


@pytest.fixture
def model(_seeded_float64):
    layers = nn.Conv2d(2, 6, 3), nn.BatchNorm2d(6), nn.Tanh(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(6, 2))


def small():
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2))


def remarks(policy):
    return [note.remark for note in policy.report().notes if note.subject.startswith("memory of")]


def run(model, sets, live=None, function=maml.meta_backward, **options):
    model.zero_grad()
    with maml.Policy(deterministic=True) as policy, live or LiveBytes() as live:
        function(model, mse, *sets, lr=0.1, **options)
    return live, policy


def assert_right(model, sets, **options):
    losses, _ = reference(model, mse, *sets, lr=0.1, **options)
    expected = torch.autograd.grad(losses.mean(), trainable(model))
    torch.testing.assert_close([p.grad for p in trainable(model)], list(expected), **TOLERANCE)


@pytest.mark.parametrize(("tasks", "steps"), [(20, 2), (2, 20)])
@pytest.mark.slow
def test_ten_times_the_work_stays_near_the_budget(model, tasks, steps):
    sets = regression_tasks(SHAPE, tasks)
    base, _ = run(model, regression_tasks(SHAPE, 2), steps=2)
    unbounded, _ = run(model, sets, steps=steps, memory_budget=float("inf"))
    bounded, policy = run(model, sets, steps=steps, memory_budget=base.peak)
    assert unbounded.peak > 2.5 * base.peak
    assert bounded.peak < 1.3 * base.peak
    assert any(remark.startswith("recomputed") for remark in remarks(policy)) == (steps == 20)
    assert_right(model, sets, steps=steps)


@pytest.mark.parametrize("options", [{"first_order": True}, {"function": maml.meta_evaluate}])
def test_below_second_order_steps_cost_no_memory(model, options):
    sets = regression_tasks(SHAPE, 2)
    (short, _), (long, policy) = (run(model, sets, steps=steps, **options) for steps in (2, 20))
    assert long.peak < 1.1 * short.peak
    assert not remarks(policy)


def test_the_default_budget_starts_recomputation(model, monkeypatch):
    monkeypatch.setattr(memory, "CPU_BUDGET", 1e6)
    sets = regression_tasks(SHAPE, 2)
    assert not remarks(run(model, sets, steps=1)[1])
    assert remarks(run(model, sets, steps=12)[1])[0].startswith("recomputed")


@pytest.mark.parametrize(
    ("steps", "graph", "kept"), [(2, 10**9, 2), (3, 10**9, 3), (4, 10**9, 0), (2, 10**10, 0)]
)
def test_on_a_cpu_a_short_loop_of_a_moderate_size_is_not_recomputed(steps, graph, kept):
    footprint = memory.Footprint(1, graph, graph // 2, 0, look_ahead=True, writes_to_data=False)
    plan = memory.choose_plan(footprint, InnerLoop(steps, {}, 2), memory.Limits(), torch.device("cpu"), 8)
    assert plan == memory.BatchPlan(1, kept)


@pytest.mark.parametrize(("tasks", "budget", "mapped"), [(1, None, False), (2, 1, False), (2, None, True)])
@pytest.mark.filterwarnings("ignore:.*more than memory_budget")
def test_a_large_task_without_convolutions_runs_under_vmap_only_beside_others(tasks, budget, mapped):
    network, seen = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Tanh()), []
    network.register_forward_hook(lambda *_: seen.append(transformed()))
    sets = [(torch.randn(tasks, 2048, 64), torch.randn(tasks, 2048, 64))] * 2
    maml.meta_backward(network, torch.nn.functional.mse_loss, *sets, memory_budget=budget)
    assert seen[-1] == mapped
    assert tasks > 1 or not any(seen)


def test_on_a_cpu_the_default_follows_a_large_task_and_yields_to_tasks_per_batch():
    large = memory.Footprint(1, 10**8, 10**9, 0, look_ahead=True, writes_to_data=False)

    def plan(steps, **limits):
        loop = InnerLoop(steps, {}, 2)
        return memory.choose_plan(large, loop, memory.Limits(**limits), torch.device("cpu"), 8)

    assert plan(2) == memory.BatchPlan(1, 2)
    assert plan(50) == memory.BatchPlan(1, 3)
    assert plan(2, tasks_per_batch=4) == memory.BatchPlan(4, 2)
    assert plan(2, tasks_per_batch=4, memory_budget=3e9) == memory.BatchPlan(2, 2)


def test_a_budget_that_cannot_be_kept_is_a_warning(model):
    sets = regression_tasks(SHAPE, 2)
    with pytest.warns(maml.PolicyWarning, match="one task alone needs more than memory_budget"):
        run(model, sets, steps=2, memory_budget=1)
    assert_right(model, sets, steps=2)


@pytest.mark.filterwarnings("ignore:tasks of")
def test_a_model_that_cannot_be_measured_says_so():
    def wiring(self, x):
        return self.net(x + torch.func.grad(lambda x: x.sin().sum())(x))

    model, sets = Wired(wiring, net=small()), regression_tasks((3,))
    with pytest.warns(maml.PolicyWarning, match="could not be measured"):
        maml.meta_backward(model, mse, *sets, lr=0.1, memory_budget=1e6)
    assert_right(model, sets)


@pytest.mark.parametrize("function", [maml.meta_backward, maml.meta_evaluate])
@pytest.mark.parametrize("name", ["memory_budget", "tasks_per_batch"])
@pytest.mark.parametrize("value", [0, -1, True, "2", float("nan")])
def test_bad_limits(function, name, value):
    with pytest.raises(UserError, match=f"{name} must be"):
        function(small(), mse, *regression_tasks((3,)), **{name: value})


def test_numpy_numbers_are_limits():
    _, policy = run(
        small(), regression_tasks((3,), 4), tasks_per_batch=np.int64(2), memory_budget=np.int64(1e9)
    )
    assert batching(policy) == ["2 per kernel call"]


@pytest.mark.filterwarnings("ignore::maml.PolicyWarning")
@pytest.mark.parametrize(
    ("tasks", "steps", "remedy"), [(8, 1, "tasks per kernel call"), (1, 12, "graphs of")]
)
def test_too_little_memory_shrinks_the_work_and_later_calls_remember(model, tasks, steps, remedy):
    sets = regression_tasks(SHAPE, tasks)
    capacity = 0.6 * run(model, sets, steps=steps)[0].peak
    _, policy = run(model, sets, LiveBytes(capacity), steps=steps)
    assert any(remark.startswith("ran out") and remedy in remark for remark in remarks(policy))
    assert_right(model, sets, steps=steps)

    _, policy = run(model, sets, LiveBytes(capacity), steps=steps)
    assert not any(remark.startswith("ran out") for remark in remarks(policy))


@pytest.mark.filterwarnings("ignore::maml.PolicyWarning")
def test_the_full_batch_gets_another_try(monkeypatch):
    monkeypatch.setattr("maml.meta.engine.schedule._CALLS_WITH_REDUCED_BUDGET", 2)
    model, sets = small(), regression_tasks((3,), 4)
    run(model, sets)
    lives = [LiveBytes(fail_at=5), None, None, None]
    assert [batching(run(model, sets, live)[1])[0][0] for live in lives] == ["2", "2", "2", "4"]


@pytest.mark.filterwarnings("ignore::maml.PolicyWarning")
@pytest.mark.parametrize("limits", [{"tasks_per_batch": 2}, {"memory_budget": 2700}])
@pytest.mark.slow
def test_running_out_anywhere_loses_no_task_and_counts_none_twice(limits):
    start = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 2))
    sets = regression_tasks((3,), 4 if "tasks_per_batch" in limits else 2)
    options = {"steps": 2, "update_buffers": True, **limits}
    clean = deepcopy(start)
    allocations, shrunk = run(clean, sets, **options)[0].allocations, 0
    for moment in range(1, allocations, allocations // 25):
        model = deepcopy(start)
        try:
            _, policy = run(model, sets, LiveBytes(fail_at=moment), **options)
        except torch.OutOfMemoryError:
            assert all(p.grad is None for p in model.parameters())
            torch.testing.assert_close(model.state_dict(), start.state_dict(), rtol=0, atol=0)
            continue
        shrunk += any(remark.startswith("ran out") for remark in remarks(policy))
        torch.testing.assert_close(model.state_dict(), clean.state_dict(), **TOLERANCE)
        torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (model, clean)), **TOLERANCE)
    assert shrunk > 12


@pytest.mark.filterwarnings("ignore::maml.PolicyWarning")
@pytest.mark.parametrize("first_order", [False, True])
def test_when_even_one_task_does_not_fit(model, first_order):
    before = snapshot(model)
    with pytest.raises(torch.OutOfMemoryError, match="Even one task at a time does not fit"):
        run(model, regression_tasks(SHAPE, 4), LiveBytes(60_000), steps=3, first_order=first_order)
    assert snapshot(model) == before
    assert all(p.grad is None for p in model.parameters())


class CountingLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.in_place, self.replaced = (nn.Buffer(torch.ones(())) for _ in range(2))

    def forward(self, output, targets):
        self.in_place += 1
        self.replaced = self.replaced + 1
        return mse(output, targets) / (self.in_place + self.replaced)


@pytest.mark.filterwarnings("ignore::maml.PolicyWarning")
@pytest.mark.parametrize("batchable", [True, False])
@pytest.mark.parametrize("function", [maml.meta_backward, maml.meta_evaluate])
def test_the_first_call_gives_the_numbers_of_a_later_one(function, batchable):
    generator, sets = torch.Generator(), regression_tasks((3,))

    def wiring(self, x):
        x = x.div_(2) + torch.rand(x.shape, generator=generator) + random.random() + np.random.rand()
        return self.net(x if batchable or x.sum() > 0 else -x)

    model, calls = Wired(wiring, net=nn.Sequential(nn.Dropout(0.3), small())), []
    for _ in range(2):
        for seed in (torch.manual_seed, generator.manual_seed, random.seed, np.random.seed):
            seed(3)
        model.zero_grad()
        loss = CountingLoss()
        losses = function(model, loss, *deepcopy(sets), steps=2).losses
        next_draws = torch.rand(()), torch.rand((), generator=generator), random.random(), np.random.rand()
        calls.append((losses, [p.grad for p in model.parameters()], loss.state_dict(), next_draws))
    torch.testing.assert_close(*calls, rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:tasks of")
def test_an_abandoned_batch_leaves_the_draws_of_a_plain_loop():
    model = Wired(
        lambda self, x: (y := self.net(x * random.random())) * (1 if y.sum() > 0 else 2),
        net=nn.Sequential(nn.Dropout(0.3), small()),
    )
    sets, losses = regression_tasks((3,)), []
    for function in (lambda *a: maml.meta_backward(*a).losses, lambda *a: reference(*a)[0]):
        torch.manual_seed(1)
        random.seed(1)
        losses.append(function(model, mse, *sets))
    torch.testing.assert_close(*losses, **TOLERANCE)


@pytest.mark.parametrize("draw", [random.random, np.random.rand])
def test_tasks_never_share_a_draw(draw):
    model, sets = Wired(lambda self, x: self.net(x * draw()), net=small()), regression_tasks((3,))
    random.seed(1), np.random.seed(1)
    expected = reference(model, mse, *sets)[0]
    random.seed(1), np.random.seed(1)
    with maml.Policy(), pytest.warns(maml.PolicyWarning, match="one at a time.*share each number"):
        torch.testing.assert_close(maml.meta_backward(model, mse, *sets).losses, expected, **TOLERANCE)
    with warnings.catch_warnings(action="error"):
        run(model, sets, tasks_per_batch=1)


def test_the_trial_is_two_passes_once_per_shape_and_shows_in_no_report(model):
    passes, backward_hooks = [], []
    model.register_forward_hook(lambda *_: passes.append(None))
    model[0].weight.register_hook(backward_hooks.append)
    counts, calls = [], []
    for tasks, shape in ((2, SHAPE), (2, SHAPE), (3, SHAPE), (2, (2, 8, 8))):
        passes.clear()
        with maml.Policy() as policy:
            maml.meta_backward(model, lambda *pair: mse(*pair), *regression_tasks(shape, tasks), steps=3)
        counts.append(len(passes))
        calls.append(policy.report().calls_by_route)
    assert counts == [6, 4, 4, 6]
    assert calls[0] == calls[1]
    assert len(backward_hooks) == 4


def test_autocast_keeps_no_copy_of_each_steps_weights():
    model = nn.Sequential(nn.Linear(3, 100), nn.Linear(100, 100), nn.Linear(100, 2)).float()
    sets, peaks = [tuple(tensor.float() for tensor in pair) for pair in regression_tasks((3,), 1)], []
    for steps in (2, 20):
        with maml.Policy("stock"), torch.autocast("cpu", torch.bfloat16), LiveBytes() as live:
            maml.meta_evaluate(model, mse, *sets, steps=steps, lr=0.01)
        peaks.append(live.peak)
    assert peaks[1] < 1.1 * peaks[0]


@pytest.mark.filterwarnings("ignore:memory of")
@pytest.mark.parametrize("memory_budget", [None, 1])
@pytest.mark.slow
def test_nothing_grows_over_many_steps(model, memory_budget):
    policy, sets = maml.Policy(deterministic=True), regression_tasks((2, 4, 4), 1)

    def size_after(steps):
        for _ in range(steps):
            with policy:
                maml.meta_backward(model, lambda *pair: mse(*pair), *sets, memory_budget=memory_budget)
        gc.collect()
        report = policy.report()
        return len(gc.get_objects()), (len(report.notes), len(report.rows), len(memory._known[model]))

    size_after(10)
    (objects, tables), (objects_later, tables_later) = size_after(10), size_after(60)
    assert objects_later - objects < 30
    assert tables_later == tables


def test_what_is_remembered_is_bounded_and_goes_with_the_model(monkeypatch):
    monkeypatch.setattr(memory, "_SHAPES_PER_MODEL", 3)
    model = small()
    for length in range(1, 6):
        maml.meta_backward(model, mse, *[(torch.randn(2, length, 3), torch.randn(2, length, 2))] * 2)
    assert len(memory._known[model]) == 3
    alive = weakref.ref(model)
    del model
    gc.collect()
    assert alive() is None


def test_a_call_leaves_only_gradients_behind_without_the_collector(model):
    live, _ = run(model, regression_tasks(SHAPE, 4), steps=3, memory_budget=6e5)
    assert live.now <= 2 * sum(p.nbytes for p in model.parameters())
