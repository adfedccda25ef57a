"""A graph that `make_fx` traces under a policy is right on other values, and if symbolic on other sizes."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

import maml


def labels(x, classes):
    """They depend on the values, so a graph that fixed them would be wrong."""
    return (x.detach().abs() * 1000).long() % classes


def attention(x, **settings):
    heads = x.transpose(1, 2)
    return F.scaled_dot_product_attention(heads, heads.cos(), heads.sin(), **settings)


def bags(mode, x):
    table = x.flatten(0, 2)
    return F.embedding_bag(labels(x[:, :, 0, 0], 20), table, mode=mode, padding_idx=3)


def unpool(x):
    return F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2, output_size=x.shape[2:])


def ctc(x):
    frames = x[:, :, 0].transpose(0, 1).log_softmax(-1)
    targets, lengths = 1 + labels(x[:, :2, 0, 0], 2), 1 + labels(x[:, 0, 0, 0], 2)
    return F.ctc_loss(frames, targets, torch.full_like(lengths, 4), lengths)


def distances(p, x):
    return torch.cdist(x[:, 0], x[:, 1], p) + x.sum().sin()  # The sum keeps order 0 in the graph.


def first(layer, x):
    return layer(x)[0]


def through(change, layer):
    return lambda x: layer(change(x))


def sequences(layer):
    return through(lambda x: x.mean(-1).transpose(1, 2), layer)


def rows(layer):
    return through(lambda x: x.mean((2, 3)), layer)


def last(x):
    return x.contiguous(memory_format=torch.channels_last)


def square(x):
    return x[:, 0] @ x[:, 1].mT


# Each makes a function of images with four channels.
LAYERS = {
    "conv1d": lambda: through(lambda x: x.flatten(2), nn.Conv1d(4, 2, 3)),
    "conv2d": lambda: nn.Conv2d(4, 6, 3, 2, 1),
    "conv3d": lambda: through(lambda x: x[:, None], nn.Conv3d(1, 2, 2)),
    "depthwise": lambda: nn.Conv2d(4, 4, 3, padding="same", dilation=2, groups=4),
    "transposed": lambda: nn.ConvTranspose2d(4, 2, 3, 2, 1, 1),
    "block": lambda: through(
        last, nn.Sequential(nn.Conv2d(4, 8, 1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)).double()
    ),
    "batch_norm": lambda: nn.BatchNorm2d(4),
    "running_norm": lambda: nn.BatchNorm2d(4).eval(),
    "instance_norm": lambda: nn.InstanceNorm2d(4, affine=True),
    "layer_norm": lambda: through(lambda x: x.movedim(1, -1), nn.LayerNorm(4)),
    "whole_layer_norm": lambda: lambda x: F.layer_norm(x, x.shape[1:]),
    "group_norm": lambda: nn.GroupNorm(2, 4),
    "weight_norm": lambda: lambda x: torch._weight_norm(x, x[:, :1, :1, :1]),
    "unpool": lambda: unpool,
    "attention": lambda: attention,
    "causal": lambda: partial(attention, is_causal=True),
    "masked": lambda: lambda x: attention(x, attn_mask=x[0, :, 0, :4] > 0),
    "encoder": lambda: sequences(nn.TransformerEncoderLayer(4, 2, 8, 0.0, batch_first=True)),
    "lstm": lambda: rows(through(lambda x: torch.stack((x, x.cos())), partial(first, nn.LSTM(4, 3)))),
    "gru": lambda: rows(
        through(lambda x: torch.stack((x, -x), 1), partial(first, nn.GRU(4, 3, 2, True, True, 0, True)))
    ),
    "cell": lambda: rows(nn.GRUCell(4, 3)),
    "norm": lambda: lambda x: x.norm(dim=-1),
    "squared_norm": lambda: lambda x: x.relu().norm(dim=1).flatten(1) ** 2,
    "abs": lambda: lambda x: x.abs().square(),
    "hypot": lambda: lambda x: x.hypot(x.cos()),
    "normalize": lambda: F.normalize,
    "cosine": lambda: lambda x: F.cosine_similarity(x, x.cos()),
    "cdist": lambda: lambda x: torch.cdist(x[:, 0], x[:, 1]),
    **{f"cdist_{p}": partial(partial, distances, p) for p in (0, 1, 3, torch.inf)},
    "own_cdist": lambda: lambda x: torch.cdist(x[:, 0], x[:, 0]) ** 2,
    "pdist": lambda: rows(torch.pdist),
    "embedding": lambda: lambda x: F.embedding(labels(x[:, 0, 0], 20), x.flatten(0, 2)),
    **{f"bags_{mode}": partial(partial, bags, mode) for mode in ("sum", "mean", "max")},
    "margin": lambda: lambda x: F.multi_margin_loss(x[:, 0, 0], labels(x[:, 1, 0, 0], 3), p=2),
    "multilabel": lambda: lambda x: F.multilabel_margin_loss(x[:, 0, 0], labels(x[:, 1, 0], 4) - 1),
    "ctc": lambda: ctc,
    "grid_sample": lambda: (
        lambda x: F.grid_sample(x, x[:, :2].movedim(1, -1), "bilinear", "reflection", False)
    ),
    "activations": lambda: lambda x: F.mish(x) + F.hardsigmoid(x) + x.sinc() + x.logaddexp(x.cos()),
    "logcumsumexp": lambda: lambda x: x.logcumsumexp(2),
    "det": lambda: lambda x: torch.det(square(x) / 4),
}

# PyTorch's own second derivatives of some operators in these fix a size, or refuse a symbolic one.
FIXED_AT_SECOND_ORDER = {"conv3d", "group_norm", "abs", "embedding", "grid_sample", "det"}
# An older PyTorch has no symbolic second derivative of a convolution at all.
NO_SYMBOLIC_SECOND = {"conv1d", "conv2d", "conv3d", "depthwise", "transposed", "block"}
NO_SYMBOLIC_SECOND = NO_SYMBOLIC_SECOND if torch.__version__ < "2.14" else set()
QUICK = {"conv1d", "block", "layer_norm", "squared_norm", "bags_mean", "pdist"}
CASES = [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in LAYERS]


@pytest.fixture(autouse=True)
def _seeded():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        dtype = torch.get_default_dtype()
        torch.set_default_dtype(torch.float64)
        yield
        torch.set_default_dtype(dtype)


def derivative(function, order):
    def at(x):
        y = function(x)
        for _ in range(order):
            (y,) = torch.autograd.grad(y.sin().sum(), x, create_graph=True)
        return y

    return at


def traced(function, mode, *inputs, route="auto", **settings):
    with maml.Policy(route):
        return make_fx(function, tracing_mode=mode, _allow_non_fake_inputs=True, **settings)(*inputs)


def differentiable(graph):
    """PyTorch 2.11 records a `detach` of each saved result, where later versions record an alias."""
    for node in graph.graph.find_nodes(op="call_function", target=torch.ops.aten.detach.default):
        node.target = torch.ops.aten.alias.default
    graph.recompile()
    return graph


def images(*size):
    return torch.randn(size or (3, 4, 6, 7), requires_grad=True)


def assert_like_eager(graph, function, x):
    with maml.Policy():
        expected = function(x)
    torch.testing.assert_close(graph(x), expected)


@pytest.mark.filterwarnings("error::maml.PolicyWarning")
@pytest.mark.parametrize("mode", ["real", "fake", "symbolic"])
@pytest.mark.parametrize("name", CASES)
def test_a_graph_is_right_on_other_inputs(name, mode):
    if name == "ctc" and mode != "real":
        pytest.skip("PyTorch has no fake kernel for it")
    for order in (1,) if mode == "symbolic" and name in NO_SYMBOLIC_SECOND else (1, 2):
        function = derivative(LAYERS[name](), order)
        resized = mode == "symbolic" and (order == 1 or name not in FIXED_AT_SECOND_ORDER)
        other = images(5, 4, 11, 13) if resized else images()
        assert_like_eager(traced(function, mode, images()), function, other)


@pytest.mark.parametrize("name", CASES)
def test_a_graph_can_be_differentiated_further(name):
    layer = LAYERS[name]()
    graph = differentiable(traced(derivative(layer, 1), "real", images()))
    assert_like_eager(derivative(graph, 1), derivative(layer, 2), images())


@pytest.mark.parametrize("mode", ["real", "symbolic"])
def test_a_zero_vector_that_the_trace_did_not_meet_has_its_curvature(mode):
    def diagonal(x):
        (slope,) = torch.autograd.grad((x.norm(dim=1) ** 2).sum(), x, create_graph=True)
        return torch.autograd.grad(slope.sum(), x)[0]

    graph = traced(diagonal, mode, images(3, 2))
    torch.testing.assert_close(graph(torch.zeros(3, 2)), torch.full((3, 2), 2.0))


@pytest.mark.parametrize("size", [1, 2, 3, 5])
def test_a_symbolic_determinant_holds_for_any_size_and_can_be_differentiated_at_the_identity(size):
    graph = differentiable(traced(derivative(torch.det, 1), "symbolic", images(2, 2)))
    assert_like_eager(derivative(graph, 1), derivative(torch.det, 2), torch.eye(size, requires_grad=True))


def test_attention_traced_on_a_long_sequence_holds_for_others():
    function = derivative(lambda x: F.scaled_dot_product_attention(x, x.cos(), x, is_causal=True), 1)
    assert_like_eager(traced(function, "symbolic", images(1, 600, 2)), function, images(1, 700, 3))


@pytest.mark.parametrize("pre_dispatch", [False, True])
def test_no_vectorised_kernel_is_left_out_of_a_graph(pre_dispatch):
    layer = LAYERS["block"]()
    assert_like_eager(
        traced(layer, "real", images(), route="native", pre_dispatch=pre_dispatch), layer, images()
    )


def test_a_backward_pass_is_traced_with_no_trial_and_no_shortcut_for_zeros():
    x = images(8, 4, 12, 12)
    with maml.Policy():
        y = nn.Conv2d(4, 4, 3)(x)

    def pull_back(v):
        return torch.autograd.grad(y, x, v, retain_graph=True)[0]

    graph = make_fx(lambda v: sum(pull_back(v) for _ in range(25)))(torch.zeros_like(y))
    assert sum("convolution" in str(node.target) for node in graph.graph.nodes) == 25
    assert_like_eager(graph, lambda v: 25 * pull_back(v), torch.randn_like(y))


@pytest.mark.parametrize("mode", ["real", "fake", "symbolic"])
@pytest.mark.parametrize("kind", ["r1", "two_sided"])
def test_a_penaltys_gradient(kind, mode):
    layer = nn.Linear(7, 2) if mode == "symbolic" and NO_SYMBOLIC_SECOND else nn.Conv2d(4, 2, 3, padding=1)
    critic = nn.Sequential(layer, nn.LeakyReLU(), nn.Tanh())

    def gradients(real):
        return torch.autograd.grad(maml.gradient_penalty(critic, real, real, kind=kind), critic[0].weight)

    other = images(6, 4, 6, 7) if mode == "symbolic" else images()
    assert_like_eager(traced(gradients, mode, images()), gradients, other)


def test_a_float16_penalty_scales_a_small_gradient_that_the_trace_did_not_meet():
    def penalty(real):
        return maml.gradient_penalty(lambda x: (x * x / 64).sum(1) / 64, real, kind="r1")

    graph, small = traced(penalty, "real", torch.randn(3, 5).half() * 16), torch.randn(3, 5).half() / 4096
    torch.testing.assert_close(graph(small), penalty(small.float()), rtol=1e-2, atol=0)
