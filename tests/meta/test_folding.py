"""Every kind of layer gives the per-task loop's meta-gradient when tasks share its kernel calls."""

from copy import deepcopy
from functools import partial
from itertools import product

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode

import maml
from maml.batching.folding import TaskAxis
from tests.support.derivatives import assert_near
from tests.support.meta_oracle import (
    Wired,
    assert_batched,
    check_finite_differences,
    check_meta_backward,
    mse,
    reference,
    regression_tasks,
    snapshot,
    trainable,
)

LINE, IMAGE, VOLUME = (2, 7), (2, 6, 5), (2, 4, 5, 4)


def conv(**settings):
    return nn.Conv2d(2, 4, 3, padding=1, **settings)


def after_conv(layer, shape=IMAGE):
    """`layer` builds a module for the four channels that a convolution gives it."""
    first = getattr(nn, f"Conv{len(shape) - 1}d")
    return shape, lambda: [first(2, 4, 3, padding=1), layer()]


def then(fn):
    return after_conv(lambda: Wired(lambda _, x: fn(x)))


def frozen(module):
    return module.requires_grad_(False)


def residual(self, x):
    out = self.norm(self.conv(x))
    out += x
    return F.relu(out, inplace=True)


def twice():
    block = nn.Sequential(nn.Conv2d(2, 2, 3, padding=1), nn.BatchNorm2d(2), nn.Tanh())
    return [block, block]


def tied():
    down, up = conv(), nn.ConvTranspose2d(4, 2, 3)
    up.weight = down.weight
    return [down, nn.Tanh(), up]


def only_bias():
    layer = conv()
    layer.weight.requires_grad_(False)
    return [layer]


def functional(fn, *weight):
    return IMAGE, lambda: [Wired(lambda self, x: fn(x, self.w), w=nn.Parameter(torch.randn(weight) / 4))]


BODIES = {
    "conv1d": (LINE, lambda: [nn.Conv1d(2, 3, 3, stride=2), nn.Tanh(), nn.Conv1d(3, 2, 2, dilation=2)]),
    "conv2d": (IMAGE, lambda: [conv(stride=2), nn.Tanh(), nn.Conv2d(4, 3, 2, bias=False)]),
    "conv3d": (VOLUME, lambda: [nn.Conv3d(2, 3, 2, stride=(1, 2, 1)), nn.Tanh(), nn.Conv3d(3, 2, 2)]),
    "transposed 1d": after_conv(lambda: nn.ConvTranspose1d(4, 2, 3, 2, 1, 1), LINE),
    "transposed 2d": after_conv(lambda: nn.ConvTranspose2d(4, 6, 3, 2, 1, 1, groups=2, dilation=2)),
    "transposed 3d": after_conv(lambda: nn.ConvTranspose3d(4, 1, 2), VOLUME),
    "grouped": (IMAGE, lambda: [conv(groups=2), nn.Tanh(), nn.Conv2d(4, 4, 3, groups=4)]),
    "1x1": (IMAGE, lambda: [nn.Conv2d(2, 3, 1), nn.Tanh(), nn.Conv2d(3, 2, 1, stride=2)]),
    "one channel": ((1, 6, 5), lambda: [nn.Conv2d(1, 1, 3), nn.BatchNorm2d(1), nn.Conv2d(1, 1, 1)]),
    "one pixel": (IMAGE, lambda: [nn.Conv2d(2, 3, (6, 5)), nn.BatchNorm2d(3), nn.Conv2d(3, 3, 1)]),
    "same padding": after_conv(lambda: nn.Conv2d(4, 2, 3, padding="same", dilation=2)),
    "reflected padding": after_conv(lambda: nn.Conv2d(4, 2, 3, padding=1, padding_mode="reflect")),
    "circular padding": after_conv(lambda: nn.Conv2d(4, 2, 3, padding=1, padding_mode="circular")),
    "channels last": (IMAGE, lambda: [conv().to(memory_format=torch.channels_last)]),
    "batch norm": after_conv(lambda: nn.BatchNorm2d(4)),
    "batch norm 1d": after_conv(lambda: nn.BatchNorm1d(4), LINE),
    "batch norm 3d": after_conv(lambda: nn.BatchNorm3d(4), VOLUME),
    "batch norm of features": ((3,), lambda: [nn.Linear(3, 4), nn.BatchNorm1d(4)]),
    "batch norm first": (IMAGE, lambda: [nn.BatchNorm2d(2)]),
    "batch norm untracked": after_conv(lambda: nn.BatchNorm2d(4, track_running_stats=False)),
    "batch norm eval": after_conv(lambda: nn.BatchNorm2d(4).eval()),
    "batch norm cumulative": after_conv(lambda: nn.BatchNorm2d(4, momentum=None)),
    "batch norm frozen": after_conv(lambda: frozen(nn.BatchNorm2d(4))),
    "bare batch norm, in place": (IMAGE, lambda: [conv(), nn.BatchNorm2d(4, affine=False), nn.ReLU(True)]),
    "layer norm": after_conv(lambda: nn.LayerNorm([6, 5])),
    "layer norm frozen": after_conv(lambda: frozen(nn.LayerNorm([4, 6, 5]))),
    "rms norm": after_conv(lambda: nn.RMSNorm(5)),
    "group norm": after_conv(lambda: nn.GroupNorm(2, 4)),
    "bare group norm, in place": (IMAGE, lambda: [conv(), nn.GroupNorm(1, 4, affine=False), nn.ReLU(True)]),
    "instance norm": after_conv(lambda: nn.InstanceNorm2d(4, affine=True)),
    "instance norm tracked": after_conv(lambda: nn.InstanceNorm2d(4, track_running_stats=True)),
    "instance norm eval": after_conv(lambda: nn.InstanceNorm2d(4, track_running_stats=True).eval()),
    "local response norm": after_conv(lambda: nn.LocalResponseNorm(3, alpha=1.0)),
    "padded max pool": after_conv(lambda: nn.MaxPool2d(3, 2, 1, ceil_mode=True)),
    "padded mean pool": after_conv(lambda: nn.AvgPool2d(3, 2, 1, ceil_mode=True, count_include_pad=False)),
    "global pool, in place": (IMAGE, lambda: [conv(), nn.AdaptiveAvgPool2d(1), nn.ReLU(True)]),
    "flattened, in place": (IMAGE, lambda: [conv(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.ReLU(True)]),
    "max pool, in place": (IMAGE, lambda: [conv(), nn.MaxPool2d(2), nn.ReLU(True)]),
    "lp pool": after_conv(lambda: nn.LPPool2d(2, 2)),
    "unpool": then(lambda x: F.max_unpool2d(*F.max_pool2d(x[..., :4], 2, return_indices=True), 2)),
    "pool without a batch axis": then(lambda x: F.max_pool2d(x[:, 0], 2)),
    "upsample": after_conv(lambda: nn.Upsample(scale_factor=2, mode="bilinear")),
    "pixel shuffle": after_conv(lambda: nn.PixelShuffle(2)),
    "prelu": after_conv(lambda: nn.PReLU(4)),
    "view": then(lambda x: x.view(x.size(0), -1)),
    "view as": then(lambda x: x.view_as(x.flatten(1))),
    "residual": (
        IMAGE,
        lambda: [conv(), Wired(residual, conv=nn.Conv2d(4, 4, 3, padding=1), norm=nn.BatchNorm2d(4))],
    ),
    "functional": functional(lambda x, w: F.conv2d(x, w.tanh(), None, 2, 1, 1, 2), 4, 1, 3, 3),
    "functional keywords": functional(lambda x, w: F.conv2d(input=x, weight=w, stride=2), 4, 2, 3, 3),
    "functional transposed": functional(lambda x, w: F.conv_transpose2d(x, w, None, 2, 0, 1, 2), 2, 2, 2, 2),
    "no batch axis": functional(lambda x, w: torch.stack([F.conv2d(one, w) for one in x]), 3, 2, 3, 3),
    "constant image": functional(lambda x, w: x + F.conv2d(torch.ones(1, 2, 8, 7), w), 2, 2, 3, 3),
    "data as filter": functional(lambda x, w: F.conv2d(w, x).transpose(0, 1) / 4, 1, 2, 7, 7),
    "frozen body": (IMAGE, lambda: [frozen(conv()), frozen(nn.BatchNorm2d(4).eval()), nn.MaxPool2d(2)]),
    "frozen middle": (IMAGE, lambda: [conv(), frozen(nn.Conv2d(4, 4, 3, groups=2)), nn.Conv2d(4, 2, 2)]),
    "frozen filter": (IMAGE, only_bias),
    "unused": (IMAGE, lambda: [Wired(lambda self, x: self.used(x), used=conv(), unused=conv())]),
    "tied": (IMAGE, tied),
    "used twice": (IMAGE, twice),
}
for rank, shape in enumerate((LINE, IMAGE, VOLUME), 1):
    for pool in ("MaxPool", "AvgPool", "AdaptiveMaxPool", "AdaptiveAvgPool"):
        BODIES[f"{pool}{rank}d"] = after_conv(partial(getattr(nn, f"{pool}{rank}d"), 2), shape)


def build(shape, layers):
    body = nn.Sequential(*layers(), nn.Tanh(), nn.Flatten())
    with torch.no_grad():
        for name, tensor in [*body.named_parameters(), *body.named_buffers()]:
            if tensor.ndim == 1:  # Norms start as the identity, which would hide a mix-up of channels.
                tensor.add_(torch.rand_like(tensor) / (1 if "running" in name else 4))
        width = body(torch.randn(2, *shape)).shape[1]
    return body.append(nn.Linear(width, 2))


@pytest.mark.parametrize(
    ("name", "tasks", "first_order"),
    [(name, 3, False) for name in BODIES]
    + [(name, 1, False) for name in BODIES if "norm" in name or "one" in name or "conv" in name]
    + [(name, 2, True) for name in ("residual", "frozen body", "unused", "tied", "used twice")],
)
@pytest.mark.usefixtures("lone_tasks_are_batched")
def test_matches_the_per_task_loop(name, tasks, first_order):
    model, sets = build(*BODIES[name]), regression_tasks(BODIES[name][0], tasks)
    before = snapshot(model)
    check_meta_backward(model, mse, *sets, steps=2, lr=0.05, first_order=first_order)
    assert snapshot(model) == before


@pytest.mark.parametrize(
    "name", ["conv2d", "transposed 2d", "batch norm", "layer norm", "group norm", "instance norm", "tied"]
)
def test_matches_finite_differences(name):
    model, sets = build(*BODIES[name]), regression_tasks(BODIES[name][0], 2)
    with maml.Policy() as policy:
        maml.meta_backward(model, mse, *sets, lr=0.1)
    assert_batched(policy)
    check_finite_differences(lambda: reference(model, mse, *sets, lr=0.1)[0].mean(), trainable(model))


@pytest.mark.usefixtures("lone_tasks_are_batched")
def test_tasks_share_the_convolution_calls():
    def calls(tasks):
        _, policy = check_meta_backward(build(*BODIES["conv2d"]), mse, *regression_tasks(IMAGE, tasks))
        return sum(row.calls for row in policy.report().rows)

    assert calls(5) == calls(1) > 0


@pytest.mark.parametrize("tasks", [1, 3])
@pytest.mark.usefixtures("lone_tasks_are_batched")
def test_filters_that_tasks_share_also_see_channels_last_images(tasks):
    _, policy = check_meta_backward(build(*BODIES["frozen body"]), mse, *regression_tasks(IMAGE, tasks))
    assert "float64 cpu channels_last" in policy.report().table()


def test_torchvision_resnet():
    resnet = pytest.importorskip("torchvision.models.resnet")
    model = resnet.ResNet(resnet.BasicBlock, [1, 1, 1, 1], num_classes=2)
    # The wide stages repeat the second, at many times the cost.
    model.layer3, model.layer4, model.fc = nn.Identity(), nn.Identity(), nn.Linear(128, 2)
    check_meta_backward(model, mse, *regression_tasks((3, 16, 16), 2), lr=0.01)


def token_tasks(**settings):
    model = nn.Sequential(nn.Embedding(5, 3, **settings), nn.Tanh(), nn.Flatten(), nn.Linear(12, 2))
    return model, [(torch.randint(5, y.shape[:2] + x.shape[2:]), y) for x, y in regression_tasks((4,))]


@pytest.mark.parametrize("padding_idx", [None, 0, 3])
def test_embedding(padding_idx):
    model, sets = token_tasks(padding_idx=padding_idx)
    check_meta_backward(model, mse, *sets, steps=2)


def test_functional_embedding_with_a_negative_padding_index():
    model, sets = token_tasks()
    model[0] = Wired(lambda self, x: F.embedding(x, self.w, -1), w=model[0].weight)
    check_meta_backward(model, mse, *sets, steps=2)


@pytest.mark.parametrize("token", [5, -1])
def test_a_token_out_of_range_does_not_read_another_tasks_table(token):
    model, sets = token_tasks()
    sets[0][0][1, 0, 0] = token
    with pytest.raises(IndexError):
        maml.meta_backward(model, mse, *sets)


def test_embedding_that_scales_by_frequency_counts_within_each_task():
    model, sets = token_tasks(scale_grad_by_freq=True)
    rates = {"0.weight": 0, "3.weight": 0.1, "3.bias": 0.1}
    with pytest.warns(maml.PolicyWarning, match="scale_grad_by_freq"):
        check_meta_backward(model, mse, *sets, lr=rates, first_order=True, batched=False)


def test_sparse_embedding():
    model, sets = token_tasks(sparse=True)
    with pytest.warns(maml.PolicyWarning, match="sparse"):
        check_meta_backward(model, mse, *sets, first_order=True, batched=False)


def test_embedding_that_renormalises_leaves_the_model_alone():
    model, sets = token_tasks(max_norm=0.5)
    before = snapshot(model)
    with pytest.warns(maml.PolicyWarning, match="max_norm"):
        check_meta_backward(model, mse, *sets, batched=False)
    maml.adapt(model, mse, (sets[0][0][0], sets[0][1][0]))
    assert snapshot(model) == before


@pytest.mark.parametrize(
    "settings", [{}, {"ignore_index": 1}, {"label_smoothing": 0.1}, {"weight": torch.tensor([1.0, 2.0, 4.0])}]
)
def test_cross_entropy_takes_each_tasks_own_mean(settings):
    sets = [(torch.randn(3, 8, 4), torch.randint(3, (3, 8))) for _ in range(2)]
    check_meta_backward(nn.Linear(4, 3), nn.CrossEntropyLoss(**settings).double(), *sets, steps=2)


@pytest.mark.parametrize("layer", [nn.Dropout(), nn.Dropout(inplace=True), nn.Dropout2d(), nn.AlphaDropout()])
def test_dropout_differs_between_tasks_and_has_the_right_gradient(layer):
    model = build(*after_conv(lambda: layer))
    sets = [(x.expand(3, *x.shape[1:]), y.expand(3, -1, -1)) for x, y in regression_tasks(IMAGE, 1)]

    def run(model):
        torch.manual_seed(1)
        return maml.meta_backward(model, mse, *sets, lr=0.05)

    with maml.Policy() as policy:
        assert len(run(model).losses.unique()) == 3
    assert_batched(policy)
    check_finite_differences(lambda: run(deepcopy(model)).loss, trainable(model))


@pytest.mark.filterwarnings("ignore::maml.PolicyWarning")
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("wrap", [nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm])
def test_spectral_norm(wrap, training):
    model = build(IMAGE, lambda: [wrap(conv())]).train(training)
    before = snapshot(model)
    check_meta_backward(model, mse, *regression_tasks(IMAGE), steps=2, lr=0.05, batched=not training)
    assert snapshot(model) == before


@pytest.mark.parametrize(
    "view",
    [lambda x: x.view(len(x), -1), lambda x: x.reshape(len(x), -1), nn.Flatten(), torch.Tensor.contiguous],
)
def test_a_write_through_a_view_reaches_its_base(view):
    def blank_first(x):
        view(x)[:, :3] = 0
        return x

    with pytest.warns(maml.PolicyWarning, match="view"):
        check_meta_backward(build(*then(blank_first)), mse, *regression_tasks(IMAGE), lr=0.05, batched=False)


@pytest.mark.parametrize(
    "norm",
    [
        partial(nn.BatchNorm1d, track_running_stats=False),
        nn.LayerNorm,
        nn.InstanceNorm1d,
        partial(nn.GroupNorm, 2),
    ],
)
def test_a_transform_inside_the_objective(norm):
    @maml.Objective
    def penalised(model, batch):
        slope = torch.func.grad(lambda x: model(x).square().sum())(batch[0])
        return mse(model(batch[0]), batch[1]) + slope.square().mean()

    model, sets = build((4, 3), lambda: [nn.Linear(3, 4), norm(4)]), regression_tasks((4, 3), 2)
    with pytest.warns(maml.PolicyWarning, match="torch.func"):
        check_meta_backward(model, mse, *sets, lr=0.05, query_loss_fn=penalised, batched=False)


def labels(x):
    return x.argmax(-1)


def multi_head(x, w):
    settings = (None, None, False, 0.0, w, w[0])
    return F.multi_head_attention_forward(x, x, x, 4, 2, w.repeat(3, 1), w[0].repeat(3), *settings)[0]


# Each takes two 4x4 matrices.
UNDER_AUTOCAST = {
    "linear": lambda x, w: F.linear(x, w, w[0]),
    "linear without bias": F.linear,
    "linear of a vector": lambda x, w: F.linear(x[0], weight=w, bias=w[0]),
    "matmul": lambda x, w: x @ w,
    "matmul of vectors": lambda x, w: x[0] @ w[0],
    "matmul with a vector": lambda x, w: torch.matmul(x, w[0]),
    "mm": torch.mm,
    "bmm": lambda x, w: x[None].bmm(w[None]),
    "addmm": lambda x, w: torch.addmm(w[0], x, w),
    "addbmm": lambda x, w: torch.addbmm(w, x[None], w[None]),
    "baddbmm": lambda x, w: w[None].baddbmm(x[None], w[None]),
    "mv": lambda x, w: x.mv(w[0].to(x)),
    "addmv": lambda x, w: torch.addmv(x[1], x, w[0].to(x)),
    "addr": lambda x, w: torch.addr(x, x[0], w[0]),
    "dot": lambda x, w: x[0].dot(w[0].to(x)),
    "vdot": lambda x, w: x[0].vdot(w[0].to(x)),
    "inner": lambda x, w: x.inner(w.to(x)),
    "inner of vectors": lambda x, w: x[0].inner(w[0].to(x)),
    "vecdot": torch.linalg.vecdot,
    "einsum": lambda x, w: torch.einsum("ij,kj->ik", x, w),
    "tensordot": lambda x, w: torch.tensordot(x, w.to(x), 1),
    "tensordot to a number": lambda x, w: torch.tensordot(x, w.to(x), 2),
    "multi_dot": lambda x, w: torch.linalg.multi_dot([x, w.to(x), x]),
    "bilinear": lambda x, w: F.bilinear(x, x, w[None].to(x), w[0, :1].to(x)),
    "prelu": lambda x, w: F.prelu(x, w[0]),
    "attention": lambda x, w: F.scaled_dot_product_attention(x[None], w[None], x[None]),
    "multi-head attention": multi_head,
    "gru cell": lambda x, w: torch.gru_cell(
        x, x, w.repeat(3, 1), w.repeat(3, 1), w[0].repeat(3), w[1].repeat(3)
    ),
    "lstm cell": lambda x, w: torch.lstm_cell(
        x, (x, x), w.repeat(4, 1), w.repeat(4, 1), w.flatten(), w.flatten()
    )[0],
    "rnn cell": lambda x, w: torch.rnn_tanh_cell(x, x, w, w, w[0], w[1]),
    "conv": lambda x, w: F.conv2d(x[None, None], w[None, None], w[0, :1]),
    "transposed conv": lambda x, w: F.conv_transpose1d(x[None], w[..., None], w[0]),
    "layer norm": lambda x, w: F.layer_norm(x, (4,), w[0], w[1]),
    "rms norm": lambda x, w: F.rms_norm(x, (4,), w[0].to(x)),
    "group norm": lambda x, w: F.group_norm(x, 2, w[0], w[1]),
    "batch norm": lambda x, w: F.batch_norm(x, None, None, w[0], w[1], True),
    "cat": lambda x, w: torch.cat([x, w]),
    "stack": lambda x, w: torch.stack([x, w]),
    "index_copy": lambda x, w: x.index_copy(0, torch.tensor([1]), w[:1]),
    "cross": lambda x, w: torch.cross(x[:3], w[:3].to(x), 0),
    "softmax": lambda x, w: x.softmax(1),
    "log_softmax": lambda x, w: F.log_softmax(x, 1),
    "softmin": lambda x, w: F.softmin(x, 1),
    "prod": lambda x, w: x.prod(),
    "trace": lambda x, w: x.trace(),
    "cdist": torch.cdist,
    "inverse": lambda x, w: torch.linalg.inv(x),
    "solve": torch.linalg.solve,
    "fft": lambda x, w: torch.fft.rfft(x).real,
    "avg_pool3d": lambda x, w: F.avg_pool3d(x.view(1, 2, 2, 4), 2),
    "adaptive_avg_pool3d": lambda x, w: F.adaptive_avg_pool3d(x.view(1, 2, 2, 4), 1),
    "max_pool3d": lambda x, w: F.max_pool3d(x.view(1, 2, 2, 4), 2),
    "reflect": lambda x, w: F.pad(x[None], (1, 1), "reflect"),
    "grid_sample": lambda x, w: F.grid_sample(x[None, None], w.view(1, 2, 4, 2), align_corners=False),
    "cross_entropy": lambda x, w: F.cross_entropy(x, labels(w)),
    "nll_loss": lambda x, w: F.nll_loss(x, labels(w)),
    "binary_cross_entropy": lambda x, w: F.binary_cross_entropy(x.sigmoid(), w.sigmoid()),
    "kl_div": lambda x, w: F.kl_div(x, w.sigmoid().to(x), reduction="sum"),
}
for loss in ("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "binary_cross_entropy_with_logits"):
    UNDER_AUTOCAST[loss] = lambda x, w, loss=loss: getattr(F, loss)(x, w.to(x))


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("name", UNDER_AUTOCAST)
def test_autocast_gives_each_call_the_precision_of_a_single_task(name):
    def one_task(x, w):
        with TaskAxis(3):
            return call(x, w)

    call, w = UNDER_AUTOCAST[name], torch.randn(3, 4, 4, dtype=torch.float32) / 2
    for dtype, mapped in product((torch.float32, torch.bfloat16), (0, None)):
        x = torch.randn(3, 4, 4).to(dtype)
        with torch.autocast("cpu", torch.bfloat16):
            expected = torch.stack([call(x[i], w[0 if mapped is None else i]) for i in range(3)])
            with maml.Policy():
                actual = torch.func.vmap(one_task, (0, mapped))(x, w[0] if mapped is None else w)
        assert actual.dtype == expected.dtype
        # A cell or an attention layer gives float32 from products in bfloat16.
        rough = expected.dtype == torch.bfloat16 or "cell" in name
        assert_near([actual], [expected], 3e-2 if rough else 1e-5)


@pytest.mark.skipif(torch.version.cuda is None, reason="needs a CUDA build of PyTorch, though no GPU")
@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_autocast_on_cuda_gives_each_call_the_dtype_of_a_single_task():
    def one_task(call, x, w):
        with TaskAxis(3):
            return call(x, w)

    cannot_run = {"gru cell", "lstm cell", "index_copy", "inverse", "solve", "binary_cross_entropy"}
    # `vmap` ends these with a sum, which autocast widens. That loses nothing.
    wider = {"addbmm", "vecdot", "trace"}
    calls = {name: call for name, call in UNDER_AUTOCAST.items() if name not in cannot_run | wider}
    calls["mixed multi_dot"] = lambda x, w: torch.linalg.multi_dot([x, w, x])
    single, batched = {}, {}
    # Fake tensors pass through CUDA's own autocast rules. The `autocast` context would want a GPU.
    torch.set_autocast_enabled("cuda", True)
    try:
        with FakeTensorMode():
            for (name, call), dtype in product(calls.items(), (torch.float32, torch.float16)):
                x, w = (torch.empty(3, 4, 4, dtype=kind, device="cuda") for kind in (dtype, torch.float32))
                single[name, dtype] = call(x.select(0, 0), w.select(0, 0)).dtype
                batched[name, dtype] = torch.func.vmap(partial(one_task, call))(x, w).dtype
    finally:
        torch.set_autocast_enabled("cuda", False)
    if torch.__version__ < "2.14":  # Our table is 2.14's, and 2.11 does not yet widen this one.
        single["rms norm", torch.float16] = torch.float32
    assert batched == single


def test_meta_backward_under_autocast():
    model = build(*BODIES["batch norm"]).float()
    sets = [(x.float(), y.float()) for x, y in regression_tasks(IMAGE)]
    with torch.autocast("cpu", torch.bfloat16), maml.Policy() as policy:
        result = maml.meta_backward(model, mse, *sets, lr=0.01)
    assert_batched(policy)
    assert (result.outputs.dtype, result.loss.dtype) == (torch.bfloat16, torch.float32)
    exact = deepcopy(model).double()
    losses, _ = reference(exact, mse, *[(x.double(), y.double()) for x, y in sets], lr=0.01)
    assert_near(
        [p.grad for p in model.parameters()], torch.autograd.grad(losses.mean(), trainable(exact)), 2e-2
    )
