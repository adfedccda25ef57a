import copy
import json
import pickle
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import maml
from tests.support.conv_case import KERNEL_ROUTES
from tests.support.refusing import refusing, watching
from tests.support.tuner import RECURS, by_route, racing, room_for, tuning_time


def convolve(policy, times=1, size=8, dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    x, w = (torch.randn(s, generator=generator).to(dtype) for s in ((2, 3, size, size), (4, 3, 3, 3)))
    with policy:
        results = [F.conv2d(x, w, w[:, 0, 0, 0], padding=1) for _ in range(times)]
    return results[-1], F.conv2d(x.double(), w.double(), w[:, 0, 0, 0].double(), padding=1).to(dtype)


@pytest.fixture
def set_precision(request):
    def set_(owner, value):
        request.addfinalizer(partial(setattr, owner, "fp32_precision", owner.fp32_precision))
        owner.fp32_precision = value

    return set_


def last_row(policy):
    return policy.report().rows[-1]


@pytest.mark.parametrize("winner", KERNEL_ROUTES)
def test_a_shape_that_recurs_gets_the_fastest_route(winner):
    policy = maml.Policy()
    with racing(winner):
        torch.testing.assert_close(*convolve(policy, RECURS))
    assert (last_row(policy).route, last_row(policy).reason[:8]) == (winner, "measured")
    for other in ({"size": 9}, {"dtype": torch.float64}):
        convolve(policy, **other)
        assert last_row(policy).reason.startswith("rule")


def test_a_one_off_pays_no_tuning():
    with racing("native") as runs:
        convolve(maml.Policy(), 5)
    assert by_route(runs) == {"cudnn": 5}


def test_new_shapes_neither_grow_the_policy_nor_push_out_what_recurs():
    policy = maml.Policy()
    with racing("native"):
        convolve(policy, RECURS, size=3)
    with room_for(8):
        for size in range(4, 40):
            convolve(policy, size=size)
    report = policy.report()
    assert len({row.shape for row in report.rows}) <= 8
    assert any(row.reason.startswith("measured") for row in report.rows)
    assert sum(report.calls_by_route.values()) == RECURS + 36


def test_tuning_stops_when_it_has_used_its_share():
    with racing("native") as runs, tuning_time(0):
        policy = maml.Policy()
        convolve(policy, RECURS)
        runs.clear()
        convolve(policy, RECURS, size=9)
    assert by_route(runs) == {"cudnn": RECURS}


def test_no_choice_depends_on_a_clock_when_deterministic():
    with racing("native") as runs:
        convolve(maml.Policy(deterministic=True), RECURS)
        assert by_route(runs) == {"cudnn": RECURS}
        tuned = maml.Policy()
        convolve(tuned, RECURS)
        runs.clear()
        torch.use_deterministic_algorithms(True)
        try:
            convolve(tuned, RECURS)
        finally:
            torch.use_deterministic_algorithms(False)
    assert by_route(runs) == {"cudnn": RECURS}


@pytest.mark.parametrize("fault", [lambda y: y * 1.01, lambda y: y * float("nan"), torch.zeros_like])
@pytest.mark.parametrize("faulty", [("native",), ("cudnn",), ("cudnn", "contiguous")])
def test_a_wrong_kernel_is_dropped_even_if_it_is_fastest_or_has_a_majority(faulty, fault):
    policy = maml.Policy()
    with (
        racing(faulty[0]),
        watching(faulty, spoil=fault),
        pytest.warns(maml.PolicyWarning, match="disagree"),
    ):
        torch.testing.assert_close(*convolve(policy, RECURS))
    assert last_row(policy).route not in faulty
    assert "dropped" in str(policy.report())


def test_tuning_waits_for_operands_that_tell_kernels_apart():
    policy = maml.Policy()
    with racing("native") as runs:
        with policy:
            for value in [0.0, float("nan")] * RECURS:
                F.conv2d(torch.full((2, 3, 8, 8), value), torch.ones(4, 3, 3, 3), padding=1)
        assert set(by_route(runs)) == {"cudnn"}
        convolve(policy, 3 * RECURS)  # Each look at the operands comes twice as late as the last.
    assert last_row(policy).route == "native"


def test_a_candidate_that_refuses_is_passed_over():
    policy = maml.Policy()
    with racing("native"), refusing("CUDNN_STATUS_NOT_SUPPORTED", routes=("contiguous",)):
        torch.testing.assert_close(*convolve(policy, RECURS))
    assert (last_row(policy).route, policy.report().fallbacks) == ("native", 0)


def test_reduced_precision_for_matrix_products_does_not_leak_into_convolutions(set_precision):
    set_precision(torch.backends.mkldnn.matmul, "bf16")
    with racing("native") as runs:
        convolve(maml.Policy(), RECURS)
    assert set(by_route(runs)) == {"cudnn", "contiguous"}


def test_the_users_flags_are_honoured_and_left_alone(monkeypatch, set_precision):
    policy = maml.Policy("cudnn")
    convolve(policy)
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    # After this, reading `allow_tf32` raises.
    set_precision(torch.backends.cudnn.conv, "ieee")
    torch.testing.assert_close(*convolve(policy))
    convolve(maml.Policy(), RECURS)
    assert [row.kernel for row in policy.report().rows] == ["oneDNN", "ATen Slow2d"]
    cudnn = torch.backends.cudnn
    assert (torch.backends.mkldnn.enabled, cudnn.benchmark, cudnn.conv.fp32_precision) == (
        False,
        True,
        "ieee",
    )


def test_pins_match_by_direction_and_size_and_the_first_rules():
    pins = [
        maml.Pin("native", "weight_gradient", input=(None, 3, 8, 8)),
        maml.Pin("contiguous", weight=[4, 3, 3, 3]),
    ]
    x = torch.randn(2, 3, 8, 8)
    with maml.Policy(pins=pins) as policy:
        model = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.Conv2d(4, 4, 3))
        model(x).sum().backward()
    rows = policy.report().rows
    assert [(row.route, row.reason) for row in rows[:2]] == [("contiguous", "pinned"), ("native", "pinned")]
    assert {row.route for row in rows[2:]} == {"cudnn"}


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: maml.Pin("auto"), "cudnn, contiguous, native"),
        (lambda: maml.Pin("native", "backward"), "weight_gradient"),
        (lambda: maml.Pin("native", input=(3, 3)), "3 to 5 sizes"),
        (lambda: maml.Pin("native", weight="1x1"), "3 to 5 sizes"),
        (lambda: maml.Policy(pins={"forward": "native"}), "maml.Pin"),
        (lambda: maml.Policy("stock", pins=[maml.Pin("native")]), "stock"),
    ],
)
def test_a_bad_pin_is_named(build, message):
    with pytest.raises(maml.UserError, match=message):
        build()


@pytest.fixture
def plan(tmp_path):
    policy = maml.Policy(pins=[maml.Pin("contiguous", input=(None, None, 5, 5))])
    with racing("native"):
        convolve(policy, RECURS)
    with refusing("CUDNN_STATUS_NOT_SUPPORTED", routes=("cudnn",)), pytest.warns(maml.PolicyWarning):
        convolve(policy, size=6)
    policy.save(tmp_path / "plan.json")
    return tmp_path / "plan.json"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_plan_brings_back_choices_refusals_and_pins(plan, encoding):
    plan.write_text(json.dumps(json.loads(plan.read_text()), indent=2), encoding=encoding, newline="\r\n")
    loaded = maml.Policy.load(plan)
    for policy in (loaded, copy.deepcopy(loaded), pickle.loads(pickle.dumps(loaded))):
        with racing("cudnn") as runs:
            torch.testing.assert_close(*convolve(policy, RECURS))
            convolve(policy, size=6)
            convolve(policy, size=5)
        assert by_route(runs) == {"native": RECURS, "contiguous": 2}


def _changed(*path, to):
    def change(text):
        place = data = json.loads(text)
        for key in path[:-1]:
            place = place[key]
        place[path[-1]] = to
        return json.dumps(data)

    return change


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (_changed("libraries", "torch", to="1.0"), "stale.*torch 1.0"),
        (_changed("devices", "cpu", to="Z80"), "stale.*Z80"),
        (_changed("format_version", to=99), "format is 99"),
        (_changed("route", to="fast"), "damaged"),
        (_changed("choices", 0, "kernel", to="magic"), "damaged.*magic"),
        (_changed("choices", 0, "shape", "dtype", to="load"), "damaged"),
        (_changed("choices", 0, "shape", "groups", to=[1]), "damaged"),
        (_changed("choices", 0, "shape", "input", to=[]), "damaged"),
        (lambda text: text[:100], "damaged"),
        (lambda text: "", "damaged"),
        (lambda text: "[]", "damaged"),
    ],
)
def test_a_stale_or_damaged_plan_is_ignored_with_a_warning(plan, change, message):
    plan.write_text(change(plan.read_text()))
    with pytest.warns(maml.PolicyWarning, match=message):
        policy = maml.Policy.load(plan)
    torch.testing.assert_close(*convolve(policy))
    assert last_row(policy).reason.startswith("rule")


@pytest.mark.parametrize("place", ["milliseconds", "excluded"])
def test_tritons_version_counts_only_in_a_plan_that_names_it(plan, place, monkeypatch):
    triton = pytest.importorskip("triton")
    assert "triton" not in json.loads(plan.read_text())["libraries"]
    # As a plan that holds no version of Triton, it opens under any.
    plan.write_text(_changed("choices", 0, place, "triton", to=1)(plan.read_text()))
    maml.Policy.load(plan).save(plan)
    assert json.loads(plan.read_text())["libraries"]["triton"] == triton.__version__
    policy = maml.Policy.load(plan)
    convolve(policy)
    assert last_row(policy).reason.startswith("plan")
    monkeypatch.setattr(triton, "__version__", "1.0")
    with pytest.warns(maml.PolicyWarning, match=r"stale.*with triton .* here that is 1\.0"):
        maml.Policy.load(plan)


def test_a_plan_for_the_cpu_asks_nothing_of_cudnn(plan, monkeypatch):
    def unsuitable():
        raise RuntimeError("cuDNN is not compatible with devices with SM < 7.5")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.backends.cudnn, "version", unsuitable)
    before = plan.read_text()
    maml.Policy.load(plan).save(plan)
    assert plan.read_text() == before


def test_a_missing_plan_is_an_error(tmp_path):
    with pytest.raises(maml.UserError, match="nowhere"):
        maml.Policy.load(tmp_path / "nowhere.json")
