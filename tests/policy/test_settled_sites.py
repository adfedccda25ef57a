"""A settled site launches most calls without the router, and the report and the fallbacks still hold."""

import json
import random
from unittest.mock import patch

import pytest
import torch
from torch import nn

import maml
from maml.ops.norm import calls
from maml.policy import router, tuning
from tests.support.derivatives import assert_near
from tests.support.refusing import new_backend, refusing, watching
from tests.support.tuner import RECURS, racing, room_for

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]
REFUSAL = "cuDNN error: CUDNN_STATUS_NOT_SUPPORTED"


@pytest.fixture(autouse=True)
def _every_call_is_brief():
    with patch.object(router, "_BRIEF_SECONDS", float("inf")):
        yield


@pytest.fixture
def seen():
    """The calls that the router times and counts one by one."""
    with patch.object(router.Ledger, "count", autospec=True, side_effect=router.Ledger.count) as count:
        yield count


def problem(device, dtype=torch.float64):
    torch.manual_seed(0)
    layers = nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3, track_running_stats=False), nn.Tanh(), nn.Conv2d(3, 1, 3)
    return nn.Sequential(*layers).to(device, dtype), torch.randn(3, 2, 5, 6).to(device, dtype)


def second_order(model, x):
    x = x.detach().requires_grad_()
    inputs = [x, *model.parameters()]
    first = torch.autograd.grad(model(x).sin().sum(), inputs, create_graph=True)
    return torch.autograd.grad(sum(g.square().sum() for g in first), inputs)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("route", ["auto", "cudnn", "contiguous"])
def test_most_calls_pass_the_router_by_and_all_are_right_and_counted(device, route, seen):
    model, x = problem(device)
    expected, policy = second_order(model, x), maml.Policy(route, deterministic=True)
    with policy:
        second_order(model, x)
    once = policy.report()
    for _ in range(39):
        with policy:
            assert_near(second_order(model, x), expected, 1e-9)
    report = policy.report()
    assert [row.calls for row in report.rows] == [40 * row.calls for row in once.rows]
    assert sum(report.calls_by_route.values()) == sum(row.calls for row in report.rows)
    assert all(row.seconds > before.seconds for row, before in zip(report.rows, once.rows, strict=True))
    assert seen.call_count < sum(report.calls_by_route.values()) / 20


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("seed", range(6))
def test_a_settled_site_takes_operands_and_gradients_of_any_strides(device, seed):
    generator = torch.Generator().manual_seed(seed)

    def odd(*size):
        order = torch.randperm(len(size), generator=generator).tolist()
        wide = torch.randn([2 * size[axis] for axis in order], generator=generator, dtype=torch.float64)
        cut = wide.to(device)[tuple(slice(0, 2 * size[a], 2) if seed % 2 else slice(size[a]) for a in order)]
        return cut.permute([order.index(axis) for axis in range(len(size))])

    n, c, k = 1 + seed % 2, 1 + seed % 3, 1 + seed // 3
    with maml.Policy(deterministic=True) as policy:
        for _ in range(8):
            operands = [t.requires_grad_() for t in (odd(n, c, 1, 4), odd(k, c, 1, 2), odd(k))]
            g = odd(n, k, 1, 3)
            ours = torch.autograd.grad(torch.conv2d(*operands), operands, g)
            x, w, b = operands
            plain = torch.einsum("nchwt,kcht->nkhw", x.unfold(3, 2, 1), w) + b[:, None, None]
            assert_near(ours, torch.autograd.grad(plain, operands, g), 1e-12)
    assert sum(policy.report().calls_by_route.values()) == 24


@pytest.mark.parametrize("device", DEVICES)
def test_a_settled_site_falls_back_when_its_kernel_begins_to_refuse(device):
    model, x = problem(device)
    expected, policy = second_order(model, x), maml.Policy(deterministic=True)
    with policy:
        second_order(model, x)
        before = sum(policy.report().calls_by_route.values())
        with (
            refusing(REFUSAL),
            patch("maml.kernels.vendor.all_gradients", side_effect=RuntimeError(REFUSAL)),
            pytest.warns(maml.PolicyWarning, match="refused"),
        ):
            results = [second_order(model, x) for _ in range(3)]
    for result in results:
        assert_near(result, expected, 1e-9)
    report = policy.report()
    assert report.calls_by_route == {"cudnn": before, "contiguous": 0, "native": 3 * before}
    assert report.fallbacks == 3 * before


def test_a_settled_site_on_a_forced_route_raises():
    model, x = problem("cpu")
    with maml.Policy("cudnn"):
        second_order(model, x)
        with refusing(REFUSAL), pytest.raises(maml.KernelError, match="forced"):
            model(x)


def test_a_change_of_flags_shows_in_the_next_call():
    layer, x = nn.Conv2d(2, 3, 3), torch.randn(2, 2, 5, 5)
    with maml.Policy("cudnn") as policy:
        for enabled in (True, True, True, False, False, True):
            with torch.backends.mkldnn.flags(enabled, None, None, None):
                layer(x)
    assert {row.kernel == "oneDNN": row.calls for row in policy.report().rows} == {True: 4, False: 2}


def test_sites_that_are_forgotten_keep_their_calls_in_the_totals():
    layer = nn.Conv1d(1, 1, 1)
    with room_for(4), maml.Policy("cudnn") as policy:
        for length in [*range(1, 12)] * 2:
            for _ in range(3):
                layer(torch.ones(1, 1, length))
    assert policy.report().calls_by_route["cudnn"] == 66


def reasons_after_recurring(policy, step):
    with policy, torch.no_grad():
        for _ in range(RECURS + 1):
            step()
    return {row.reason.partition(":")[0]: row.route for row in policy.report().rows}


@pytest.mark.cuda
@pytest.mark.parametrize("idle", [True, False])
def test_the_hosts_time_decides_only_while_the_device_waits_for_it(idle):
    layer, x = nn.Conv2d(2, 3, 3).cuda(), torch.randn(2, 2, 5, 5, device="cuda")
    # Until the work is done, and on the host. The copy is the cheapest to launch, but far too slow.
    times = {"cudnn": (1.5, 0.5), "contiguous": (3.0, 0.1), "native": (1.0, 0.9)}
    with watching(times) as runs:

        def timed(device, run):
            result = run()
            return *times[runs[-1][0]], result

        with (
            patch.multiple(tuning, _seconds=timed, is_idle=lambda device: idle),
            patch("maml.kernels.routes._BACKENDS", []),
        ):
            reasons = reasons_after_recurring(maml.Policy(), lambda: layer(x))
    assert reasons == {
        "rule": "cudnn",
        **({"measured on the host": "cudnn"} if idle else {"measured": "native"}),
    }


@pytest.mark.cuda
def test_nothing_is_compiled_for_brief_eager_launches_and_a_replay_chooses_for_itself(tmp_path):
    layer, x = nn.Conv2d(2, 3, 3).cuda(), torch.randn(2, 2, 5, 5, device="cuda")
    policy = maml.Policy()
    with (
        new_backend() as backend,
        racing("cudnn"),
        patch.multiple(tuning, is_idle=lambda device: True, _BRIEF_LAUNCH_SECONDS=float("inf")),
    ):
        assert "measured on the host" in reasons_after_recurring(policy, lambda: layer(x))
        assert backend.runs == 0
        with policy, torch.no_grad():
            compiled = maml.compile(lambda: layer(x), backend="graph")
            for _ in range(3):
                compiled()
    policy.save(tmp_path / "plan.json")
    choices = json.loads((tmp_path / "plan.json").read_text())["choices"]
    assert {c["settings"]["eager"]: "new" in c["milliseconds"] for c in choices} == {True: False, False: True}


@pytest.mark.cuda
@pytest.mark.parametrize("exact", [True, False])
def test_a_plan_that_names_no_precision_or_mode_holds_for_each(tmp_path, exact):
    model, x = problem("cuda", torch.float32)
    policy, path = maml.Policy(), tmp_path / "plan.json"
    with patch("maml.kernels.routes._BACKENDS", []), racing("native"):
        reasons_after_recurring(policy, lambda: model(x))
    policy.save(path)
    plan = json.loads(path.read_text())
    for choice in plan["choices"]:
        choice["settings"] = {
            name: choice["settings"][name] for name in ("vendor_enabled", "deterministic", "effort")
        }
    path.write_text(json.dumps(plan))
    with maml.Policy.load(path) as loaded:
        vector = dict(model.named_parameters())
        maml.hvp(model, nn.MSELoss(), (x, x[:, :1, :1, :2]), vector) if exact else model(x)
    assert {row.reason[:4] for row in loaded.report().rows if row.direction == "forward"} == {"plan"}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("seed", range(12))
def test_a_batch_norm_on_usual_operands_goes_straight_to_its_function(device, seed):
    draw = random.Random(seed)
    size = [2 + seed % 2, *(draw.choice([1, 2, 3]) for _ in range(draw.randint(1, 4)))]
    torch.manual_seed(seed)
    x = torch.randn(size, dtype=torch.float64).to(device)
    scale, shift = torch.randn(2, 2 * size[1], dtype=torch.float64).to(device)
    usual = seed % 3 > 0
    operands = [t.requires_grad_() for t in (x, *(t[: size[1]] if usual else t[::2] for t in (scale, shift)))]

    def plain(x, scale, shift):
        var, mean = torch.var_mean(x, [0, *range(2, x.ndim)], correction=0, keepdim=True)
        return (x - mean) / (var + 0.1).sqrt() * scale.view_as(mean) + shift.view_as(mean)

    def ours(x, scale, shift):
        return nn.functional.batch_norm(x, None, None, scale, shift, True, eps=0.1)

    def second(norm):
        first = torch.autograd.grad(norm(*operands).sin().sum(), operands, create_graph=True)
        return first + torch.autograd.grad(sum(g.square().sum() for g in first), operands)

    with maml.Policy(), patch.object(calls, "run_block", side_effect=calls.run_block) as general:
        assert_near(second(ours), second(plain), 1e-9)
    assert general.called != usual
