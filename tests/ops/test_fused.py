"""Cross-entropy, norms and activations on large tensors, against plain operators in float64."""

import copy
import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import maml
from maml.ops.fused import formula
from tests.support.live_bytes import LiveBytes
from tests.support.replays import assert_like_eager, replays

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]
LABELS = torch.tensor([[0, 5, -100, 2, 3], [-100, 1, 1, 4, 5]])
WEIGHT = torch.tensor([0.5, 2.0, 1.0, 0.0, 3.0, 1.5])


@pytest.fixture
def all_are_large(monkeypatch):
    """Every tensor takes the formulas, and ten rows of six make three blocks."""
    monkeypatch.setattr(formula, "_FEWEST", 1)
    monkeypatch.setattr(formula, "LARGE", {"cpu": 1, "cuda": 1})
    monkeypatch.setattr(formula, "_FEWEST_IN_A_BLOCK", {"cpu": 24, "cuda": 24})


def written_gelu(x):
    return 0.5 * x * (1.0 + torch.tanh(math.sqrt(2.0 / math.pi) * (x + 0.044715 * torch.pow(x, 3.0))))


def written_rms_norm(x, scale):
    variance = x.pow(2).mean(-1, keepdim=True)
    return scale * (x * torch.rsqrt(variance + 1e-3))


def plain_layer_norm(x, scale=1, shift=0, axes=(-1,)):
    x = x - x.mean(axes, keepdim=True)
    return x / (x.square().mean(axes, keepdim=True) + 1e-5).sqrt() * scale + shift


def cross_entropy(x, weighted=False, **settings):
    weight = WEIGHT.to(x.device, x.dtype) if weighted else None
    return F.cross_entropy(x.flatten(0, 1), LABELS.flatten().to(x.device), weight, **settings)


X, W = (2, 5, 6), (6,)
# The report's name, the function, its operands' sizes, and a twin if stock PyTorch's own is not right.
CASES = {
    "gelu": ("gelu", F.gelu, [X], None),
    "transposed gelu": ("gelu", lambda x: F.gelu(x.mT), [X], None),
    "tanh gelu": ("gelu with tanh", partial(F.gelu, approximate="tanh"), [X], None),
    "written gelu": ("gelu with tanh", written_gelu, [X], None),
    "silu": ("silu", F.silu, [X], None),
    "layer norm": ("layer_norm", lambda x, *p: F.layer_norm(x, W, *p), [X, W, W], plain_layer_norm),
    "bare layer norm": ("layer_norm", lambda x: F.layer_norm(x, W), [X], plain_layer_norm),
    "frozen layer norm": (
        "layer_norm",
        lambda x: F.layer_norm(x, W, WEIGHT.to(x), WEIGHT.to(x)),
        [X],
        lambda x: plain_layer_norm(x, WEIGHT.to(x), WEIGHT.to(x)),
    ),
    "shifted layer norm": (
        "layer_norm",
        lambda x, shift: F.layer_norm(x, W, None, shift),
        [X, W],
        lambda x, shift: plain_layer_norm(x, 1, shift),
    ),
    "layer norm of all": (
        "layer_norm",
        lambda x, *p: F.layer_norm(x, X, *p),
        [X, X, X],
        partial(plain_layer_norm, axes=(0, 1, 2)),
    ),
    "rms norm": ("rms_norm", lambda x, w: F.rms_norm(x, W, w, 1e-3), [X, W], written_rms_norm),
    "written rms norm": ("rms_norm", written_rms_norm, [X, W], None),
    "cross-entropy": ("cross_entropy", cross_entropy, [X], None),
    "classes last": (
        "cross_entropy",
        lambda x: F.cross_entropy(x.mT, LABELS.to(x.device)),
        [X],
        cross_entropy,
    ),
    **{
        f"cross-entropy {reduction} {weighted} {smoothing}": (
            "cross_entropy",
            partial(cross_entropy, weighted=weighted, reduction=reduction, label_smoothing=smoothing),
            [X],
            None,
        )
        for reduction, weighted, smoothing in [("mean", True, 0.2), ("sum", True, 0), ("none", False, 0.2)]
    },
}


def operands_of(sizes, device="cpu", dtype=torch.float64):
    generator = torch.Generator().manual_seed(0)
    drawn = [2 * torch.randn(size, generator=generator).bfloat16() for size in sizes]
    return [tensor.to(device, dtype).requires_grad_() for tensor in drawn]


def derivatives(function, operands, orders):
    """The last order makes no graph, so that it runs the quick forms."""
    results = last = [function(*operands)]
    for order in range(orders):
        # Each element has its own phase, as a norm's and a softmax's Jacobians send a constant to zero.
        total = sum(
            (t.flatten().double() / 8 + torch.arange(t.numel(), device=t.device)).sin().sum() for t in last
        )
        last = torch.autograd.grad(total, operands, create_graph=order + 1 < orders, materialize_grads=True)
        results = [*results, *last]
    return [t.detach().cpu().double() for t in results]


def remarks(policy, subject):
    return " ".join(note.remark for note in policy.report().notes if note.subject == subject)


def took(policy, name):
    return "from its inputs alone" in remarks(policy, name)


@pytest.mark.usefixtures("all_are_large")
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("case", CASES)
class TestEachFormula:
    def test_three_derivatives(self, case, device):
        name, function, sizes, twin = CASES[case]
        for orders in (1, 2, 3):
            with maml.Policy() as policy:
                found = derivatives(function, operands_of(sizes, device), orders)
            torch.testing.assert_close(found, derivatives(twin or function, operands_of(sizes), orders))
            assert took(policy, name)

    @pytest.mark.parametrize("autocast", [False, True])
    def test_bfloat16(self, case, device, autocast):
        name, function, sizes, twin = CASES[case]
        with torch.autocast(device, torch.bfloat16, autocast):
            stock = function(*operands_of(sizes, device, torch.bfloat16))
            with maml.Policy() as policy:
                ours = function(*operands_of(sizes, device, torch.bfloat16))
                found = derivatives(function, operands_of(sizes, device, torch.bfloat16), 2)
        assert (ours.dtype, ours.stride()) == (stock.dtype, stock.stride())
        assert took(policy, name)
        for result, right in zip(found, derivatives(twin or function, operands_of(sizes), 2), strict=True):
            assert (result - right).norm() <= 0.06 * right.norm()

    def test_under_vmap(self, case, device):
        name, function, sizes, twin = CASES[case]
        for mapped in {(True,) * 3, (True, False, False), (len(sizes) == 1, True, False)}:
            axes = tuple(0 if flag else None for flag in mapped[: len(sizes)])
            stacked = [size if axis is None else (3, *size) for size, axis in zip(sizes, axes, strict=True)]

            def loop(*operands, axes=axes):
                tasks = [
                    [t if a is None else t[n] for t, a in zip(operands, axes, strict=True)] for n in range(3)
                ]
                return torch.stack([(twin or function)(*task) for task in tasks])

            with maml.Policy() as policy:
                found = derivatives(torch.vmap(function, axes), operands_of(stacked, device), 2)
            torch.testing.assert_close(found, derivatives(loop, operands_of(stacked), 2))
            assert took(policy, name)

    def test_other_transforms_and_a_checkpoint(self, case, device):
        _, function, sizes, twin = CASES[case]

        def results(function, wrap):
            x, *rest = operands_of(sizes, device)

            def loss(x):
                return function(x, *rest).sin().sum()

            y = function(x, *rest)
            with forward_ad.dual_level():  # Only the backward pass meets a tangent.
                (dual,) = torch.autograd.grad(y, x, forward_ad.make_dual(y.detach(), y.detach().cos()))
                tangent = forward_ad.unpack_dual(dual).tangent
            return [
                torch.func.hessian(loss)(x),
                torch.autograd.functional.hessian(loss, x, vectorize=True),
                derivatives(wrap(function), [x, *rest], 2),
                tangent,
            ]

        with maml.Policy():
            found = results(function, lambda f: partial(checkpoint, f, use_reentrant=False))
        with maml.Policy("stock"):
            plain = (lambda x: x * x.sigmoid()) if function is F.silu else twin or function
            torch.testing.assert_close(found, results(plain, lambda f: f))

    @pytest.mark.parametrize("backward", ["batched", "nested vmap", "dual", "jvp", "beside a norm"])
    def test_a_checkpoint_is_recomputed_alike(self, case, device, backward):
        _, function, sizes, twin = CASES[case]
        x, *rest = operands_of(sizes, device)

        def gradient(y):
            pull_back, v = lambda v: torch.autograd.grad(y, x, v)[0], y.detach()
            if backward == "batched":
                return torch.autograd.grad(y, x, v[None], is_grads_batched=True)[0]
            if backward == "nested vmap":
                return torch.vmap(torch.vmap(pull_back))(v[None, None])
            if backward == "jvp":
                return torch.func.jvp(pull_back, (v,), (v.cos(),))[1]
            if backward == "dual":
                with forward_ad.dual_level():
                    return forward_ad.unpack_dual(pull_back(forward_ad.make_dual(v, v.cos()))).tangent
            length = (x * 0).norm()
            return pull_back(v) + length

        with maml.Policy():
            found = gradient(checkpoint(lambda x: function(x.sin(), *rest).sin(), x, use_reentrant=False))
        plain = (lambda x: x * x.sigmoid()) if function is F.silu else twin or function
        torch.testing.assert_close(found, gradient(plain(x.sin(), *rest).sin()))

    def test_keeps_only_its_inputs_and_may_be_written_to(self, case, device):
        _, function, sizes, _ = CASES[case]
        operands = operands_of([(2, 5, 6), *sizes[1:]], device)
        with maml.Policy(), LiveBytes() as live:
            y = function(*operands)
            held = live.now - y.untyped_storage().nbytes()
            y.mul_(2).sum().backward()
        # The written norm's last product keeps the normalised input.
        assert held < operands[0].nbytes * (2 if case == "written rms norm" else 1)


@pytest.mark.usefixtures("all_are_large")
@pytest.mark.parametrize("case", ["gelu", "tanh gelu", "silu"])
def test_activations_are_flat_far_from_zero(case):
    x = torch.tensor([-1e18, -1e4, -100, 100, 1e4, 1e18], requires_grad=True)
    with maml.Policy():
        (slope,) = torch.autograd.grad(CASES[case][1](x).sum(), x, create_graph=True)
    torch.testing.assert_close(torch.autograd.grad(slope.sum(), x)[0], torch.zeros(6))


@pytest.mark.usefixtures("all_are_large")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
def test_rms_norm_has_stocks_default_eps(dtype):
    x = (operands_of([X])[0] * 1e-4).to(dtype)
    with maml.Policy():
        found = F.rms_norm(x, W)
    torch.testing.assert_close(found, F.rms_norm(x, W))


@pytest.mark.usefixtures("all_are_large")
def test_cross_entropy_with_masked_classes_no_labels_and_bad_labels():
    mask = torch.tensor([0, 0, 0, 0, 0, -math.inf])
    for labels in (torch.arange(10) % 5, torch.full((10,), 3)):

        def loss(x, labels=labels):
            return F.cross_entropy(x + mask, labels, ignore_index=3, reduction="sum")

        with maml.Policy():
            found = derivatives(loss, operands_of([(10, 6)]), 2)
        torch.testing.assert_close(found, derivatives(loss, operands_of([(10, 6)]), 2))
    (x,) = operands_of([(10, 6)])
    with maml.Policy():
        F.cross_entropy(x, torch.full((10,), -100)).backward()
        assert not x.grad.any()
        with pytest.raises(IndexError, match="Target 6 is out of bounds"):
            F.cross_entropy(x, torch.full((10,), 6))
        with pytest.raises(TypeError, match="weight"):
            F.cross_entropy(x, labels, weight=[1.0] * 6)


def test_small_tensors_and_probabilities_keep_their_path():
    small, large = operands_of([(10, 6), (512, 512)])
    with maml.Policy() as policy:
        F.gelu(small), written_gelu(small), F.layer_norm(small, W), cross_entropy(small.view(X))
        F.cross_entropy(large, large.softmax(1))
    assert "inputs alone" not in str(policy.report())


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("options", [False, True])
def test_cross_entropy_holds_three_tensors_of_the_logits_size(device, dtype, options):
    labels = torch.arange(512, device=device)
    settings = {"weight": torch.rand(2048, device=device), "label_smoothing": 0.1} if options else {}
    with maml.Policy(), torch.autocast(device, torch.bfloat16, dtype is torch.bfloat16), LiveBytes() as live:
        logits = torch.randn(512, 2048, device=device, dtype=dtype, requires_grad=True)
        (gradient,) = torch.autograd.grad(
            F.cross_entropy(logits, labels, **settings), logits, create_graph=True
        )
        torch.autograd.grad(gradient, logits, gradient.detach())
    # The logits, the vector and the product, and the temporaries of one block.
    assert live.peak < 3.5 * logits.nbytes


@pytest.mark.usefixtures("all_are_large")
def test_a_written_form_is_left_alone_if_it_differs_or_lets_a_result_out():
    kept = []

    def other_constant(x):
        return 0.5 * x * (1.0 + torch.tanh(math.sqrt(2.0 / math.pi) * (x + 0.05 * torch.pow(x, 3.0))))

    def other_axis(x):
        return x * torch.rsqrt(x.pow(2).mean(0, keepdim=True) + 1e-3)

    def other_tensor(x):
        y = x + 1
        return y * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-3)

    def returning(x):
        variance = x.pow(2).mean(-1, keepdim=True)
        return x * torch.rsqrt(variance + 1e-3), variance

    def storing(x, keep=kept.append):
        variance = x.pow(2).mean(-1, keepdim=True)
        keep(variance)
        return x * torch.rsqrt(variance + 1e-3)

    layer = nn.ModuleDict({"tanh": nn.Tanh()})
    layer.tanh.register_forward_hook(lambda module, args, result: kept.append(result))

    def hooked(x):
        return 0.5 * x * (1.0 + layer.tanh(math.sqrt(2.0 / math.pi) * (x + 0.044715 * torch.pow(x, 3.0))))

    (x,) = operands_of([X])
    with maml.Policy() as policy:
        other_constant(x), other_axis(x), other_tensor(x)
        for y, variance in (returning(x), (storing(x), kept[0]), (hooked(x), kept[1])):
            assert torch.autograd.grad(y.sum(), variance)[0].all()
    assert not policy.report().notes


@pytest.mark.parametrize(("family", "name"), [("gpt2", "gelu with tanh"), ("llama", "rms_norm")])
def test_hugging_faces_written_forms(family, name, request):
    from tests.support.hugging_face import tiny

    torch.manual_seed(0)
    model, words = tiny(family), torch.randint(3, 11, (2, 5))

    def product():
        with maml.Policy() as policy:
            return derivatives(
                lambda *_: model(words, labels=words).loss, list(model.parameters()), 2
            ), policy

    expected, _ = product()
    request.getfixturevalue("all_are_large")
    found, policy = product()
    assert took(policy, name)
    for result, right in zip(found, expected, strict=True):
        assert (result - right).norm() <= 1e-3 * right.norm()


class Written(nn.Module):
    def forward(self, x):
        return written_gelu(x)


def network(device="cpu"):
    torch.manual_seed(0)
    layers = nn.Linear(6, 8), nn.LayerNorm(8), Written(), nn.Linear(8, 8), nn.RMSNorm(8), nn.SiLU()
    return nn.Sequential(*layers, nn.Linear(8, 6)).to(device, torch.float64)


def tasks(device="cpu"):
    return operands_of([X], device)[0].detach(), LABELS.to(device)


@pytest.mark.parametrize("device", DEVICES)
def test_batched_tasks(device, request):
    model = network(device)
    twin = copy.deepcopy(model)
    maml.meta_backward(twin, F.cross_entropy, tasks(device), tasks(device), steps=2, lr=0.1)
    request.getfixturevalue("all_are_large")
    with maml.Policy() as policy:
        maml.meta_backward(model, F.cross_entropy, tasks(device), tasks(device), steps=2, lr=0.1)
    torch.testing.assert_close([p.grad for p in model.parameters()], [p.grad for p in twin.parameters()])
    assert all(took(policy, name) for name in ("layer_norm", "gelu with tanh", "rms_norm", "cross_entropy"))
    assert "2 per kernel call" in str(policy.report())


@pytest.mark.usefixtures("all_are_large")
def test_a_compiled_step():
    def scenario(wrap):
        model, (x, y) = network(), tasks()
        step = wrap(
            lambda x: maml.meta_backward(model, F.cross_entropy, (x, y), (x, y), steps=1, lr=0.1).loss
        )
        return model, lambda index: step(x + index)

    policy = assert_like_eager(scenario, calls=4)
    assert replays(policy)
    assert took(policy, "gelu with tanh")


@pytest.fixture
def everything_recurs(monkeypatch, all_are_large):
    monkeypatch.setattr("maml.policy.fusing.CALLS", 2)
    monkeypatch.setattr("maml.policy.fusing.ELEMENTS_ON_A_CPU", 0)


@pytest.fixture
def builds(monkeypatch, everything_recurs):
    """The traced graphs, which stand in for Inductor's code."""
    graphs = []
    monkeypatch.setattr("maml.torch_private.has_cpp_compiler", lambda: True)
    monkeypatch.setattr("maml.torch_private.has_triton", lambda: True)
    monkeypatch.setattr("maml.torch_private.run_inductor", lambda graph, *_: graphs.append(graph) or graph)
    return graphs


def repeat(case, device="cpu", dtype=torch.float64, tolerance=1e-9, **settings):
    _, function, sizes, twin = CASES[case]
    expected = derivatives(twin or function, operands_of(sizes), 2)
    with maml.Policy(**settings) as policy:
        for _ in range(3):
            found = derivatives(function, operands_of(sizes, device, dtype), 2)
            for result, right in zip(found, expected, strict=True):
                assert (result - right).norm() <= tolerance * right.norm()
    return remarks(policy, f"second derivative of {CASES[case][0]}")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("case", ["shifted layer norm", "cross-entropy mean True 0.2"])
def test_a_derivative_that_recurs_is_traced_and_used(builds, case, device):
    assert repeat(case, device) == "fused by Inductor"


@pytest.mark.cuda
def test_a_recorded_step_keeps_the_fused_code(builds):
    model, data = network("cuda"), tasks("cuda")
    step = maml.compile(partial(maml.meta_backward, model, F.cross_entropy, steps=1, lr=0.1), backend="graph")
    gradients = []
    with maml.Policy() as policy:
        for _ in range(5):
            model.zero_grad()
            step(data, data)
            gradients.append([p.grad.clone() for p in model.parameters()])
    torch.testing.assert_close(gradients[-1], gradients[0])
    assert replays(policy)
    assert remarks(policy, "second derivative of cross_entropy") == "fused by Inductor"


def test_a_deterministic_policy_builds_nothing(builds):
    repeat("silu", deterministic=True)
    assert not builds


def test_builds_are_bounded(builds, monkeypatch):
    monkeypatch.setattr("maml.policy.fusing.MOST_BUILDS", 2)
    with maml.Policy() as policy:
        for length in (3, 4, 5, 6) * 3:
            F.silu(operands_of([(length, 2)])[0]).sum().backward()
    assert len(builds) == 2
    assert "not fused, as 2 other shapes have been" in remarks(policy, "first derivative of silu")


def test_wrong_code_is_dropped(builds, monkeypatch):
    monkeypatch.setattr("maml.torch_private.run_inductor", lambda f, *_: lambda *t: [r * 1.01 for r in f(*t)])
    with pytest.warns(maml.PolicyWarning, match="differs from the formula"):
        assert "dropped" in repeat("silu")


def test_without_a_compiler_the_report_says_so(everything_recurs, monkeypatch):
    monkeypatch.setattr("maml.torch_private.has_cpp_compiler", lambda: False)
    assert repeat("silu") == "not fused: Inductor finds no C++ compiler"


@pytest.mark.slow
def test_inductor_on_a_cpu(everything_recurs):
    if not maml.torch_private.has_cpp_compiler():
        pytest.skip("needs a C++ compiler")
    assert repeat("cross-entropy", dtype=torch.float32, tolerance=1e-5) == "fused by Inductor"


@pytest.mark.cuda
@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.06)])
@pytest.mark.parametrize("case", ["written gelu", "layer norm", "cross-entropy"])
def test_inductor_on_a_gpu(everything_recurs, case, dtype, tolerance):
    assert repeat(case, "cuda", dtype, tolerance) == "fused by Inductor"
