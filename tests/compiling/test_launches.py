"""A replay launches few kernels, and gives the bits of the eager call."""

import random
from collections import Counter
from contextlib import contextmanager, nullcontext

import pytest
import torch
import torch.nn.functional as F

import maml
from benchmarks.meta_workloads import PROBLEMS
from maml.compiling import cuda_graph, launches, signature
from maml.kernels.triton import launch
from tests.support.replays import replays
from tests.support.tuner import trusted_kernels

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


def assert_same_bits(function, make_arguments):
    """Returns how often the replay calls each operator."""
    step = maml.compile(function, backend="graph")
    profiler = torch.autograd.profiler.profile()
    with maml.Policy() as policy:
        for seed in range(3):
            found = []
            for run in (function, step):
                torch.manual_seed(seed)
                arguments = make_arguments()
                with profiler if run is step and seed == 2 else nullcontext():
                    results = run(*arguments)
                found.append((results, arguments, [[a is b for a in results] for b in results]))
            torch.testing.assert_close(*found, rtol=0, atol=0, equal_nan=True, check_stride=True)
    assert replays(policy) == 1
    outermost = (event for event in profiler.function_events if event.cpu_parent is None)
    return Counter(event.name.removeprefix("aten::") for event in outermost)


def test_a_repeated_step_runs_once():
    def function(x):
        return [x.sin()[1:].exp() + x.sin()[1:].exp() + x.sin()[:-1]]

    operators = assert_same_bits(function, lambda: [torch.randn(4)])
    assert (operators["sin"], operators["exp"]) == (1, 1)


def test_a_cast_that_undoes_another_is_left_out():
    def function(x):
        back = x.bfloat16().sin().float().view(2, 6).t().bfloat16()
        return [back.cos(), back[1:].exp(), *(part * 2 for part in back.split(3))]

    assert assert_same_bits(function, lambda: [torch.randn(3, 4)])["_to_copy"] == 1


def overwritten_between_casts(x, which):
    tensors = [x.bfloat16().sin()]
    tensors.append(tensors[0].float())
    tensors[which].mul_(3)
    return [tensors[1].bfloat16() * tensors[0]]


OTHER_CASTS = {
    "narrowed first": lambda x: [x.sin().bfloat16().float().cos()],
    "to the other half": lambda x: [x.bfloat16().sin().float().half().cos()],
    "a later part": lambda x: [x.bfloat16().sin().float()[1:].bfloat16().cos()],
    "from a later part": lambda x: [x.bfloat16().sin()[1:].float().bfloat16().cos()],
    "with gaps": lambda x: [x.bfloat16().sin()[:, :2].float().bfloat16().cos()],
    "reinterpreted": lambda x: [x.half().sin().view(torch.bfloat16).float().half().cos()],
    "returned": lambda x: [y := x.bfloat16().sin(), y.float().bfloat16()],
    "source overwritten": lambda x: overwritten_between_casts(x, 0),
    "copy overwritten": lambda x: overwritten_between_casts(x, 1),
    "result overwritten": lambda x: [(y := x.bfloat16().sin()).float().bfloat16().add_(1) * y],
}


@pytest.mark.parametrize("name", OTHER_CASTS)
def test_other_pairs_of_casts_keep_their_result(name):
    assert_same_bits(OTHER_CASTS[name], lambda: [torch.randn(3, 4)])


def overwritten_operand(x, y):
    first = x.sin()
    y.add_(1)
    return [first + x.sin()]


def overwritten_through_an_untracked_view(x, y):
    first, second = x.sin(), x.sin()
    second.unsafe_chunk(2)[0].add_(1)
    return [first * second]


ONLY_ALIKE = {
    "operand overwritten through another input": overwritten_operand,
    "result overwritten": lambda x, y: [x.sin().add_(1) * x.sin()],
    "untracked view": overwritten_through_an_untracked_view,
    "both returned": lambda x, y: [x.sin(), x.sin()],
    "random": lambda x, y: [torch.rand_like(x) - torch.rand_like(x)],
    "signs of zero": lambda x, y: [(x * 0.0).reciprocal() - (x * -0.0).reciprocal()],
}


@pytest.mark.parametrize("name", ONLY_ALIKE)
def test_steps_that_only_look_alike_both_run(name):
    assert_same_bits(ONLY_ALIKE[name], lambda: [x := torch.randn(4), x[1:]])


@pytest.mark.cuda
def test_independent_steps_share_a_launch_unless_they_round_twice():
    def function(*xs):
        sums = [(x * 0.3 + x).sin() for x in xs]
        return [*sums, *(x.add(x, alpha=0.3) for x in xs)]

    operators = assert_same_bits(function, lambda: [torch.randn(n, 3, device="cuda") for n in (1, 2, 3)])
    assert operators == {"_foreach_mul": 1, "_foreach_add": 1, "sin": 3, "add": 3}


@pytest.mark.cuda
def test_only_so_many_steps_wait_for_one_launch(monkeypatch):
    monkeypatch.setattr(launches, "_REACH", 3 * launches._SMALLEST_COUNTED)
    operators = assert_same_bits(
        lambda x: [(x + n).sin() * 2 for n in range(20)], lambda: [torch.randn(2, device="cuda")]
    )
    assert 4 <= operators["_foreach_mul"] <= 6


STEPS = [
    *[lambda a, b: a + b, lambda a, b: a - b, lambda a, b: a * b, lambda a, b: a * 0.7] * 2,
    lambda a, b: a.add(b, alpha=0),
    lambda a, b: a.add(b, alpha=0.3),
    lambda a, b: a.clone(),
    lambda a, b: a.sin(),
    lambda a, b: a.T,
    lambda a, b: a + b[:1],
    lambda a, b: a * torch.rand_like(a),
    lambda a, b: a.copy_(b * 0.5),
    lambda a, b: a.add_(b.sin()),
    lambda a, b: a.T.T.mul_(0.5),
    lambda a, b: torch.empty_like(a).copy_(b),
]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("seed", range(6))
def test_random_programs_with_views_and_writes_keep_their_bits(seed, device, monkeypatch):
    if seed % 2:
        monkeypatch.setattr(launches, "_REACH", 4 * launches._SMALLEST_COUNTED)
    rng = random.Random(seed)
    plan = [(rng.choice(STEPS), rng.randrange(n), rng.randrange(n)) for n in range(4, 70)]

    def function(*inputs):
        values = list(inputs)
        for step, a, b in plan:
            values.append(step(values[a], values[b]))
        return [value.cos() for value in values[::2]]

    def arguments():
        whole = torch.randn(3, 3, 3, device=device)
        return [*whole, whole[0].T]

    operators = assert_same_bits(function, arguments)
    assert any("foreach" in name for name in operators) == (device == "cuda")


@pytest.mark.cuda
def test_a_compiled_omniglot_step_takes_at_most_200_launches(monkeypatch, record_property):
    """All that the CUDA graph captures, and all that a call launches around its replay, at the full size.

    Kernels, matrix products, cuDNN's calls, copies and fills each count one. Triton's kernels are counted
    and not run, as its interpreter would take hours, so no values are compared.
    """
    standin = pytest.importorskip("standin", reason="only the simulated device counts launches")
    triton, counts = [], {}

    @contextmanager
    def counting(part):
        triton.clear()
        with standin.counting() as seen:
            yield
        kinds = ("launches", "blas", "cudnn", "memcpy_memset", "to_device", "to_host")
        counts[part] = Counter({kind: seen[kind] for kind in kinds}) + Counter(triton)

    def capture(run, stream, real=cuda_graph.capture):
        return real(counting("captured")(run), stream)

    monkeypatch.setattr(launch, "launch", lambda module, *args, **options: triton.append(module))
    monkeypatch.setattr(launch, "_missing", {torch.device("cuda", 0): None})
    monkeypatch.setattr(signature, "agree", lambda *args: True)
    monkeypatch.setattr(cuda_graph, "capture", capture)

    problem = PROBLEMS["omniglot-5"]
    model = problem.network().cuda()
    step = maml.compile(
        lambda *sets: (
            maml.meta_backward(model, F.cross_entropy, *sets, steps=problem.steps, lr=problem.lr).loss
        )
    )
    labels = torch.arange(problem.ways, device="cuda").repeat(problem.tasks, 1)
    sets = [(torch.randn(*labels.shape, 1, 28, 28, device="cuda"), labels.clone()) for _ in range(2)]
    with trusted_kernels(), maml.Policy(route="native") as policy:
        for _ in range(4):
            model.zero_grad()
            with counting("around"):
                step(*sets)
    total = counts["captured"] + counts["around"]
    record_property("launches", dict(total))
    assert replays(policy, "a CUDA graph")
    assert {"convolution", "norm", "launches"} <= total.keys()
    assert not total["cudnn"]
    assert total.total() <= 200, counts
