"""When a policy gives work to the vectorised kernels, and what it says of that."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import maml
from tests.support.conv_case import random_tensor
from tests.support.derivatives import assert_near
from tests.support.dispatch import Recorder
from tests.support.refusing import is_norm, refusing, watching
from tests.support.tuner import deterministic_run, racing

pytest.importorskip("numba")
LOOPS = "vectorised loops"


def network(pool=None):
    torch.manual_seed(0)
    layers = nn.Conv2d(2, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), pool or nn.MaxPool2d(2)
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(64, 3)).double()


TASKS = random_tensor((3, 3, 2, 7, 6), 0), torch.arange(3).expand(3, 3)


def step(model):
    model.zero_grad()
    maml.meta_backward(model, F.cross_entropy, TASKS, TASKS, steps=2, lr=0.1, update_buffers=True)
    return [p.grad.clone() for p in model.parameters()] + [model[1].running_mean, model[1].running_var]


def check(policy, times=1, pool=None, run=step):
    ours, plain = network(pool), network(pool)
    for _ in range(times):
        with policy:
            actual = run(ours)
        with maml.Policy("stock"):
            expected = step(plain)
        torch.testing.assert_close(actual, expected, rtol=1e-9, atol=1e-12)
    return policy.report()


def norm_remarks(report):
    return " ".join(
        f"{row.kernel}, {row.reason}" for row in report.rows if row.shape.startswith("batch_norm")
    )


def is_norms_forward(shape, direction):
    return is_norm(shape, direction) and direction == "forward"


def directions(runs):
    return [direction for _, _, direction in runs]


@pytest.fixture
def loops_run():
    """The norm's passes that the loops have run."""
    with watching(["vectorised"], is_norm) as runs:
        yield runs


@pytest.fixture
def clock():
    """Every convolution kernel takes as long, and a norm is fastest in the loops."""
    with racing("vectorised", is_norm):
        yield


@pytest.fixture
def slow_loops():
    with racing("vectorised", is_norm, lead=-5):
        yield


def test_the_native_route_runs_all_three_orders_in_the_loops(loops_run):
    report = check(maml.Policy("native"))
    assert all(LOOPS in row.kernel for row in report.rows)
    assert LOOPS in norm_remarks(report)
    assert set(directions(loops_run)) == {"forward", "gradient", "second"}


@pytest.mark.parametrize("route", ["cudnn", "contiguous"])
def test_other_routes_keep_out_of_them(route, clock, loops_run):
    assert LOOPS not in str(check(maml.Policy(route), 3))
    assert not loops_run


@pytest.mark.parametrize(
    "pool",
    [
        nn.MaxPool2d(3, 2),
        nn.MaxPool2d(2, padding=1),
        nn.MaxPool2d(2, ceil_mode=True),
        nn.MaxPool2d(2, dilation=2),
    ],
    ids=str,
)
def test_windows_that_do_not_tile_the_image_are_left_to_aten(pool, loops_run):
    check(maml.Policy("native"), pool=pool)
    assert not loops_run


def test_auto_measures_them_from_the_second_call_on(clock):
    policy = maml.Policy()
    assert LOOPS not in str(check(policy))
    report = check(policy, 2)
    assert {
        row.direction for row in report.rows if row.reason.startswith("measured") and LOOPS in row.kernel
    } == {
        "forward",
        "weight_gradient",
    }
    assert "measured: vectorised" in norm_remarks(report)


def test_a_norm_stays_with_aten_if_that_is_faster(slow_loops):
    assert "layer by layer, measured" in norm_remarks(check(maml.Policy(), 3))


def test_a_norm_stays_with_aten_if_the_loops_disagree(clock):
    with (
        watching(["vectorised"], is_norms_forward, spoil=lambda results: (results[0] + 1, *results[1:])),
        pytest.warns(maml.PolicyWarning, match="batch_norm .* dropped the vectorised kernel"),
    ):
        assert LOOPS not in norm_remarks(check(maml.Policy(), 3))


def test_a_norm_whose_kernel_lacks_memory_falls_back():
    with (
        refusing("out of memory", is_norms_forward, ["vectorised"], torch.OutOfMemoryError),
        pytest.warns(maml.PolicyWarning, match="refused the forward of batch_norm"),
    ):
        assert "layer by layer, fallback" in norm_remarks(check(deterministic_run()))


def test_a_plan_keeps_a_norms_choice(slow_loops, tmp_path):
    check(measured := maml.Policy(), 3)
    measured.save(tmp_path / "plan.json")
    report = check(maml.Policy.load(tmp_path / "plan.json", deterministic=True))
    assert "layer by layer, plan" in norm_remarks(report)


def test_a_norm_does_not_change_its_way_between_a_checkpoints_two_passes(clock):
    model, x = network().to(memory_format=torch.channels_last), TASKS[0][0]
    expected = torch.autograd.grad(model(x).sum(), model[0].weight)
    with maml.Policy() as policy:
        for _ in range(25):
            actual = torch.autograd.grad(checkpoint(model, x, use_reentrant=False).sum(), model[0].weight)
            assert_near(actual, expected, 1e-10)
    assert LOOPS not in norm_remarks(policy.report())


def test_without_a_clock_they_run_in_training_or_by_a_plan(clock, tmp_path):
    assert LOOPS not in str(check(maml.Policy(deterministic=True), 3))
    measured = maml.Policy()
    check(measured, 2)
    measured.save(tmp_path / "plan.json")
    for policy in (
        deterministic_run(),
        maml.Policy.load(tmp_path / "plan.json", deterministic=True),
    ):
        report = check(policy)
        assert all(LOOPS in row.kernel for row in report.rows)
        assert LOOPS in norm_remarks(report)


def test_a_compiled_step_replays_them(loops_run):
    policy, compiled = maml.Policy("native"), maml.compile(step)
    check(policy, 5, run=compiled)
    assert "replayed" in str(policy.report())
    assert directions(loops_run).count("second") >= 2 * 5


def test_a_dispatch_mode_sees_every_operator_and_the_report_says_why(loops_run):
    with Recorder() as recorder:
        report = check(maml.Policy("native"))
    assert "bmm" in recorder.names()
    assert all("dispatch mode" in row.reason for row in report.rows)
    assert "dispatch mode" in norm_remarks(report)
    assert not loops_run


@pytest.mark.parametrize("order", [1, 2])
def test_batched_gradients_through_a_norm_that_ran_in_the_loops(order, loops_run):
    x = random_tensor((2, 16, 3, 3), 0, layout="channels_last").requires_grad_()
    vectors, found = random_tensor((3, *x.shape), 1), []
    for route in ("native", "cudnn"):
        with maml.Policy(route):
            y = F.batch_norm(x, None, None, training=True).sin()
            y = torch.autograd.grad(y.sum(), x, create_graph=True)[0] if order == 2 else y
        found.append(torch.autograd.grad(y, x, vectors, is_grads_batched=True))
    assert_near(*found, 1e-10)
    assert directions(loops_run) == ["forward", "gradient"][:order]


def test_threads_share_a_policy():
    policy, models = maml.Policy("native"), [network() for _ in range(5)]

    def run(model):
        with policy:
            return [step(model) for _ in range(4)][-1]

    expected = run(models[0])
    with ThreadPoolExecutor(4) as threads:
        for actual in threads.map(run, models[1:]):
            assert_near(actual, expected, 1e-12)


def test_a_released_plan_that_names_retired_kernels_opens_whole(tmp_path):
    old = json.loads((Path(__file__).parents[1] / "fixtures/format_1/plan.json").read_text())
    path = tmp_path / "plan.json"
    check(policy := maml.Policy())
    policy.save(path)
    here = json.loads(path.read_text())
    path.write_text(json.dumps(old | {key: here[key] for key in ("libraries", "devices")}))
    maml.Policy.load(path).save(path)
    new = json.loads(path.read_text())
    assert {"gather", "batch-last", "batch-channels-last"} < {choice["kernel"] for choice in old["choices"]}
    assert new["pins"] == old["pins"] != []
    for before, after in zip(old["choices"], new["choices"], strict=True):
        times = {
            name: ms
            for name, ms in before["milliseconds"].items()
            if "gather" not in name and "batch" not in name
        }
        assert (after["shape"], after["milliseconds"]) == (before["shape"], times)
        assert after["kernel"] == (
            before["kernel"] if before["kernel"] in times else min(times, key=times.get)
        )


def test_a_compiled_step_settles_its_norms_in_its_first_call(clock):
    # The forward direction is never measured, so the first norm runs before any vectorised convolution.
    report = check(maml.Policy(pins=[maml.Pin("cudnn", "forward")]), 5, run=maml.compile(step))
    assert "replayed" in str(report)
    assert "measured: vectorised" in norm_remarks(report)
