"""Triton's batch norm against stock PyTorch in float64. On a simulated device, set TRITON_INTERPRET=1."""

import math
from copy import deepcopy

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import maml
from maml.kernels.routes import PLAIN, kernels_for
from maml.kernels.triton import launch, norm
from maml.models import Conv4
from maml.ops.norm import block
from maml.ops.norm.batch_norm import Running
from maml.ops.norm.selections import MaxPool
from tests.support.meta_oracle import reference, trainable
from tests.support.tuner import trusted_kernels

pytestmark = pytest.mark.cuda
EPS = 1e-5
TOLERANCES = {torch.float64: 1e-10, torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 3e-2}


@pytest.fixture(autouse=True, scope="module")
def _poisoned_outputs():
    if reason := launch.obstacle(torch.zeros(1, device="cuda")):
        pytest.skip(reason)
    with pytest.MonkeyPatch.context() as patch:
        for name in ("_images", "_rows"):
            patch.setattr(norm, name, lambda *args, empty=getattr(norm, name): empty(*args).fill_(math.nan))  # noqa: B008
        yield


def operands(size, dtype=torch.float32, scale_dtype=None, mean=0.0):
    torch.manual_seed(0)
    x = (torch.randn(size, dtype=torch.float64) + mean).to(dtype)
    scale, shift = torch.randn(2, size[1]).to(scale_dtype or dtype)
    return [x.contiguous(memory_format=torch.channels_last), scale, shift]


def call_of(x, scale, shift, window, slope, running=Running()):  # noqa: B008
    pool = None if window == (1, 1) else MaxPool(window)
    shape = block._shape(x, (scale, shift, running.mean, running.var), EPS, pool, slope)
    return block._NormCall(shape, x, scale, shift, EPS, running, pool, slope)


def triton_for(call):
    kernel = kernels_for(call.shape)[0]
    assert kernel.name == "triton"
    return kernel


def fused(*arguments):
    call = call_of(*arguments)
    return call.run(triton_for(call))


def twin(x, scale, shift, window, slope):
    var, mean = torch.var_mean(x, (0, 2, 3), correction=0, keepdim=True)
    y = F.max_pool2d((x - mean) / (var + EPS).sqrt() * scale[:, None, None] + shift[:, None, None], window)
    return y if slope is None else F.leaky_relu(y, slope) if slope else y.relu()


def derivatives(function, tensors, window, slope, order):
    """The result and each order's gradients, for cotangents that every dtype holds exactly."""
    generator = torch.Generator().manual_seed(1)

    def noise(like):
        return (torch.randint(-32, 33, like.shape, generator=generator) / 16).to(like)

    leaves = [t.detach().requires_grad_() for t in tensors]
    found = [y := function(*leaves, window, slope)]
    g = noise(y).requires_grad_()
    last = torch.autograd.grad(y, leaves, g, create_graph=order > 1)
    for reached in range(2, order + 1):
        found += last
        total = sum((t * noise(t)).sum() for t in last)
        last = torch.autograd.grad(total, (g, *leaves[:2]), create_graph=reached < order)
    return [t.detach().cpu() for t in (*found, *last)]


def both(tensors, window=(2, 2), slope=0, order=2):
    found = derivatives(fused, [t.cuda() for t in tensors], window, slope, order)
    return zip(found, derivatives(twin, [t.double() for t in tensors], window, slope, order), strict=True)


def distance(found, expected):
    return float((found.double() - expected.double()).norm() / expected.double().norm())


def check(tensors, *args, limit=None, **kwargs):
    for found, expected in both(tensors, *args, **kwargs):
        torch.testing.assert_close(
            found.double(),
            expected,
            rtol=0,
            atol=(limit or TOLERANCES[tensors[0].dtype]) * float(expected.abs().max()),
        )


@settings(max_examples=8)
@given(
    size=st.tuples(st.integers(2, 3), st.sampled_from([2, 5, 36]), st.integers(4, 7), st.integers(4, 7)),
    window=st.sampled_from([(2, 2), (1, 1), (3, 2), (1, 4)]),
    slope=st.sampled_from([0, 0.2, None]),
)
def test_generated_blocks_and_two_derivatives(size, window, slope):
    check(operands(size, torch.float64), window, slope)


@pytest.mark.parametrize(
    ("dtype", "scale_dtype"),
    [(torch.float32, None), (torch.float16, torch.float32), (torch.float16, None), (torch.bfloat16, None)],
)
def test_dtypes(dtype, scale_dtype):
    check(operands((2, 4, 5, 7), dtype, scale_dtype))


@pytest.mark.parametrize("most_shares", [1, 2])
def test_a_share_of_several_tiles(monkeypatch, most_shares):
    monkeypatch.setattr(norm, "_MOST_SHARES", most_shares)
    monkeypatch.setattr(norm, "plan", norm.plan.__wrapped__)
    check(operands((3, 3, 7, 6), torch.float64))


def test_more_shares_than_are_read_at_once():
    tensors = operands((1, 2, 46, 46), torch.float64)
    call = call_of(*(t.cuda() for t in tensors), (1, 1), None)
    assert norm.plan(call.shape).shares > 64
    assert distance(call.run(triton_for(call)).cpu(), twin(*tensors, (1, 1), None)) < 1e-12


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16])
def test_a_third_derivative_comes_from_the_plain_form(dtype):
    check(operands((2, 3, 4, 5), dtype), slope=0.1, order=3, limit=4 * TOLERANCES[dtype])


def test_ties_go_to_the_first_pixel_whatever_the_scales_sign():
    x, _, shift = operands((2, 3, 4, 4), torch.float64)
    check([x.round(), torch.tensor([1.5, -0.5, 0.0]).double(), shift.abs()])


def test_the_scales_gradients_alone():
    x, *rest = operands((3, 3, 6, 6), torch.float64)
    leaves = [t.cuda().requires_grad_() for t in rest]
    found = torch.autograd.grad(fused(x.cuda(), *leaves, (2, 2), 0).sum(), leaves)
    torch.testing.assert_close(found, torch.autograd.grad(twin(x.cuda(), *leaves, (2, 2), 0).sum(), leaves))


@pytest.mark.parametrize(("dtype", "mean"), [(torch.float32, 1e4), (torch.float16, 500.0)])
def test_running_statistics_under_a_large_mean(dtype, mean):
    x, scale, shift = operands((3, 4, 6, 6), dtype, torch.float32, mean)
    running = Running(torch.ones(4, device="cuda"), torch.ones(4, device="cuda"), 0.75)
    fused(x.cuda(), scale.cuda(), shift.cuda(), (2, 2), 0, running)
    for found, batch in zip((running.var, running.mean), torch.var_mean(x.double(), (0, 2, 3)), strict=True):
        assert distance(found.cpu(), 0.25 + 0.75 * batch) < 1e-6


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.filterwarnings("ignore:invalid value")  # From the interpreter's NumPy.
def test_a_bad_pixel_spoils_its_own_channel(value):
    x, scale, shift = operands((2, 3, 5, 5))
    x[1, 1, 4, 4] = value  # In no window.
    running = Running(torch.zeros(3, device="cuda"), torch.ones(3, device="cuda"), 0.1)
    y = fused(x.cuda(), scale.cuda(), shift.cuda(), (2, 2), 0, running).cpu()
    assert y[:, 1].isnan().all()
    assert y[:, ::2].isfinite().all()
    assert running.var.isnan().tolist() == [False, True, False]


def test_a_closed_relu_stops_an_infinite_gradient():
    x, scale, shift = (t.cuda().requires_grad_() for t in operands((2, 3, 4, 4)))
    y = fused(x, scale, shift, (1, 1), 0)
    assert (y == 0).any()
    assert torch.autograd.grad(y, x, torch.where(y == 0, math.inf, 1.0))[0].isfinite().all()


@pytest.mark.parametrize(
    ("dtype", "limit"), [(torch.float32, 1e-4), (torch.float16, 5e-3), (torch.bfloat16, 3e-2)]
)
@pytest.mark.parametrize(("size", "window"), [((3, 6, 6, 5), (2, 2)), ((1, 6, 1, 3), (1, 1))])
def test_the_comparison_raises_no_false_alarm_and_has_no_effect(dtype, limit, size, window):
    x, scale, shift = (t.cuda() for t in operands(size, dtype))
    running = Running(torch.zeros_like(scale), torch.ones_like(scale), 0.1)
    call, state = call_of(x.fill_(math.nan), scale, shift, window, 0, running), torch.cuda.get_rng_state()
    pairs = list(zip(call.results(triton_for(call)), call.results(PLAIN), strict=True))
    assert len(pairs) == 7
    assert all(distance(*pair) < limit for pair in pairs), [distance(*pair) for pair in pairs]
    assert torch.equal(torch.cuda.get_rng_state(), state)
    assert not running.mean.any()


def test_a_wrong_second_derivative_drops_the_kernel(monkeypatch):
    right = norm.second
    monkeypatch.setattr(norm, "second", lambda *args: tuple(1.1 * t for t in right(*args)))
    x, scale, shift = (t.cuda().requires_grad_() for t in operands((2, 3, 3, 3)))
    with maml.Policy(route="native"), pytest.warns(Warning, match="dropped the triton kernel"):
        y = F.batch_norm(x, None, None, scale, shift, training=True)
    assert distance(y.detach(), twin(x, scale, shift, (1, 1), None).detach()) < 1e-5


def conv4_and_tasks(downsample, tasks=2):
    torch.manual_seed(0)
    model = Conv4((1, 16, 16), 2, filters=2, downsample=downsample)
    return model, [(torch.randn(tasks, 2, 1, 16, 16), torch.tensor([[0, 1]] * tasks)) for _ in range(2)]


@pytest.fixture
def launched(monkeypatch):
    """The direction and the shape of each call. The comparison, which has its own tests, is left out."""
    calls, run = [], norm._run

    def counted(shape, name, *args, **options):
        calls.append((name, shape))
        run(shape, name, *args, **options)

    monkeypatch.setattr(norm, "_run", counted)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    with trusted_kernels():
        yield calls


def meta_gradient(model, tasks):
    model, tasks = deepcopy(model).cuda(), [tuple(t.cuda() for t in task) for task in tasks]
    with maml.Policy("native", pins=[maml.Pin("cudnn")]):
        maml.meta_backward(model, F.cross_entropy, *tasks, lr=0.1, tasks_per_batch=2)
    return torch.cat([p.grad.flatten() for p in trainable(model)]).cpu()


def exact_meta_gradient(model, tasks):
    model = deepcopy(model).double()
    losses, _ = reference(model, F.cross_entropy, *((x.double(), y) for x, y in tasks), lr=0.1)
    return torch.cat([g.flatten() for g in torch.autograd.grad(losses.mean(), trainable(model))])


@pytest.mark.parametrize(("downsample", "window", "layers"), [("pool", (2, 2), 4), ("stride", (1, 1), 3)])
def test_a_conv4_meta_gradient(launched, downsample, window, layers):
    problem = conv4_and_tasks(downsample)
    assert distance(meta_gradient(*problem), exact_meta_gradient(*problem)) < 1e-3
    seconds = [(s.window, s.slope) for name, s in launched if name == "second" and s.size[1] == 4]
    assert seconds == [(window, 0)] * layers


@pytest.mark.parametrize("tasks", [1, 2])
def test_norms_after_filters_that_the_tasks_share(launched, lone_tasks_are_batched, tasks):
    problem = model, _ = conv4_and_tasks("pool", tasks)
    for module in model.modules():
        if isinstance(module, torch.nn.Conv2d):
            module.requires_grad_(False)
    assert distance(meta_gradient(*problem), exact_meta_gradient(*problem)) < 1e-3
    assert len({s.size for name, s in launched if name == "forward" and s.size[1] == 2 * tasks}) == 4


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_block_in_autocast(launched, dtype):
    torch.manual_seed(0)
    layers = torch.nn.Conv2d(2, 4, 3), torch.nn.BatchNorm2d(4), torch.nn.ReLU(), torch.nn.MaxPool2d(2)
    model = torch.nn.Sequential(*layers, torch.nn.Flatten(), torch.nn.Linear(4, 2))
    tasks = [(torch.randn(2, 3, 2, 4, 4), torch.tensor([[0, 1, 1]] * 2)) for _ in range(2)]
    with torch.autocast("cuda", dtype):
        found = meta_gradient(model, tasks)
    assert distance(found, exact_meta_gradient(model, tasks)) < 3 * TOLERANCES[dtype]
    assert {(s.dtype, s.window) for name, s in launched if name == "second"} == {(dtype, (2, 2))}
