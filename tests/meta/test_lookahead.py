"""Delaying, reordering and leaving out work changes no result, whatever the model does with its layers."""

from copy import deepcopy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import maml
from maml.batching.lookahead import Lookahead
from tests.support.cube import Cube
from tests.support.dispatch import Recorder
from tests.support.meta_oracle import (
    TOLERANCE,
    Wired,
    assert_batched,
    check_finite_differences,
    check_meta_backward,
    mse,
    per_task,
    reference,
    regression_tasks,
    snapshot,
    trainable,
)
from tests.support.waits import counting_waits

IMAGE = (2, 7, 6)
BIAS, POOL = "convolution before batch_norm", "max_pool2d"
BOTH = {BIAS, POOL}


def shortcuts(policy):
    return {note.subject for note in policy.report().notes} & BOTH


def build(wiring, *, channels=4, norm=None, scale=None, shape=IMAGE, **parts):
    """`wiring(m, x)` over `m.conv` and `m.norm`, then a linear head."""
    norm = nn.BatchNorm2d(channels) if norm is None else norm
    body = Wired(wiring, conv=nn.Conv2d(shape[0], channels, 3, padding=1), norm=norm, **parts)
    with torch.no_grad():
        for tensor in [*norm.parameters(), *norm.buffers()]:
            if tensor.is_floating_point():
                tensor.add_(torch.rand_like(tensor) / 2)
        if scale is not None:
            norm.weight.copy_(torch.tensor(scale))
        width = deepcopy(body)(torch.randn(2, *shape)).flatten(1).shape[1]
    return nn.Sequential(body, nn.Tanh(), nn.Flatten(), nn.Linear(width, 2))


def check(model, expected, sets=None, loss=mse, **settings):
    before = snapshot(model)
    settings = {"steps": 2, "lr": 0.05} | settings
    _, policy = check_meta_backward(model, loss, *(sets or regression_tasks(IMAGE)), **settings)
    assert shortcuts(policy) == expected
    assert snapshot(model) == before
    return policy


def pool(x):
    return F.max_pool2d(x, 2)


def normed(m, x):
    return m.norm(m.conv(x))


def block(m, x):
    return pool(F.relu(normed(m, x)))


def staged(use, rectifier=F.relu):
    """`use` gets the output of every layer, after all have been called."""

    def wiring(m, x):
        c = m.conv(x)
        n = m.norm(c)
        r = rectifier(n)
        return use(c, n, r, pool(r))

    return wiring


def between(action):
    """`action` sees the output of every layer before the next one does."""

    def wiring(m, x):
        for layer in (m.conv, m.norm, F.relu, pool):
            x = layer(x)
            action(x)
        return x

    return wiring


def under(context, *layers):
    def wiring(m, x):
        for name, layer in (("conv", m.conv), ("norm", m.norm), ("relu", F.relu), ("pool", pool)):
            if name in layers:
                with context():
                    x = layer(x)
            else:
                x = layer(x)
        return x

    return wiring


def measured_under(context):
    def wiring(m, x):
        r = F.relu(normed(m, x))
        with context():
            size = r.mean()
        return r * size.clone()

    return wiring


def residual(m, x):
    out = normed(m, x)
    out += x.repeat(1, 2, 1, 1)
    return pool(F.relu(out, inplace=True))


def input_overwritten(m, x):
    x = x.clone()
    r = F.relu(x)
    x.mul_(-2)
    return normed(m, r + x)


def input_overwritten_before_reuse(m, x):
    x = x.clone()
    r = F.relu(x)
    p = pool(r)
    x.mul_(-2)
    return pool(m.conv(r)) + p.repeat(1, 2, 1, 1)


def assigned(m, x):
    out = torch.zeros_like(x).repeat(1, 2, 1, 1)
    out[:] = F.relu(normed(m, x))
    return out


def assert_like_a_tensor(x):
    assert isinstance(x, torch.Tensor)
    assert torch.is_tensor(x)
    assert x.dim() == x.ndim == len(x.shape) == 4
    assert (x.size(1), x.dtype, x.device.type, x.is_meta) == (4, torch.float64, "cpu", False)


HABITS = {
    "plain": (block, BOTH),
    "relu in place": (lambda m, x: pool(F.relu(normed(m, x), inplace=True)), BOTH),
    "relu_ with its result dropped": (lambda m, x: pool([n := normed(m, x), n.relu_()][0]), BOTH),
    "torch.relu": (lambda m, x: pool(torch.relu(normed(m, x))), BOTH),
    "leaky": (lambda m, x: pool(F.leaky_relu(normed(m, x), 0.2)), BOTH),
    "leaky in place": (lambda m, x: pool(F.leaky_relu(normed(m, x), 3, True)), BOTH),
    "leaky, not monotone": (lambda m, x: pool(F.leaky_relu(normed(m, x), -2.0)), {BIAS}),
    "two rectifiers": (lambda m, x: pool(F.relu(F.leaky_relu(normed(m, x)))), BOTH),
    "no rectifier": (lambda m, x: pool(normed(m, x)), BOTH),
    "no norm": (lambda m, x: pool(m.conv(x).relu()), {POOL}),
    "no pool": (lambda m, x: normed(m, x).relu(), {BIAS}),
    "pool, then relu": (lambda m, x: pool(normed(m, x)).relu_(), BOTH),
    "relu, then norm": (lambda m, x: pool(m.norm(m.conv(x).relu())), {POOL}),
    "relu in place, then norm": (lambda m, x: pool(m.norm(m.conv(x).relu_())), {POOL}),
    "norm twice": (lambda m, x: pool(m.norm(normed(m, x))), BOTH),
    "relu of the data": (lambda m, x: m.conv(pool(x.relu())) + pool(x).mean(), {POOL}),
    "two branches": (
        lambda m, x: pool([a := m.conv(x), b := m.conv(-x), m.norm(a) * m.norm(b)][2]) + pool(a * b),
        set(),
    ),
    "conv reused": (staged(lambda c, n, r, p: p + pool(c)), BOTH),
    "norm reused": (staged(lambda c, n, r, p: p + F.avg_pool2d(n, 2)), BOTH),
    "relu reused": (staged(lambda c, n, r, p: p + F.max_pool2d(r, 3, 2, (0, 1))), BOTH),
    "all reused in a list": (staged(lambda c, n, r, p: torch.cat([c, n, r], 1) + p.mean()), BOTH),
    "reused by keyword": (staged(lambda c, n, r, p: torch.add(input=c, other=r)), BOTH),
    "norm reused after relu_": (staged(lambda c, n, r, p: n + p.mean(), torch.relu_), BOTH),
    "norm overwritten, then relu reused": (staged(lambda c, n, r, p: n.mul_(-2) + r + p.mean()), BOTH),
    "conv output as a filter": (
        lambda m, x: F.conv2d(normed(m, x).relu(), m.conv(x)[:2], m.conv.bias[:2]) / 99,
        {BIAS},
    ),
    "residual": (residual, {BIAS}),
    "input overwritten": (input_overwritten, {BIAS}),
    "assigned": (assigned, {BIAS}),
    "pooled norm overwritten": (lambda m, x: pool(normed(m, x)).mul_(-2), BOTH),
    "pool with indices": (lambda m, x: F.max_pool2d(normed(m, x).relu(), 2, return_indices=True)[0], {BIAS}),
    "inspected": (between(assert_like_a_tensor), set()),
    "as_tensor": (lambda m, x: torch.as_tensor(normed(m, x)), {BIAS}),
    "own Function": (lambda m, x: Cube.apply(normed(m, x).relu()), {BIAS}),
    "conv without grad": (under(torch.no_grad, "conv"), {POOL}),
    "norm without grad": (under(torch.no_grad, "norm"), {POOL}),
    "relu without grad": (under(torch.no_grad, "relu"), {BIAS}),
    "pool without grad": (under(torch.no_grad, "pool"), {BIAS}),
    "measured without grad": (measured_under(torch.no_grad), {BIAS}),
}


@pytest.mark.parametrize("name", HABITS)
def test_a_models_habits(name):
    wiring, expected = HABITS[name]
    check(build(wiring, scale=[1.2, -0.7, 0.5, 1.0]), expected)


OBSTACLES = {
    "pooled relu overwritten": lambda m, x: block(m, x).sub_(0.8),
    "pooled relu overwritten through a view": lambda m, x: [p := block(m, x), p[:, :2].neg_()][0],
    "leaky relu overwritten": lambda m, x: F.leaky_relu(normed(m, x), 0.2).neg_(),
    "input overwritten before reuse": input_overwritten_before_reuse,
    "measured in inference mode": measured_under(torch.inference_mode),
    "copied by a constructor": lambda m, x: torch.as_tensor(normed(m, x), dtype=torch.complex128).real,
}


@pytest.mark.parametrize("name", OBSTACLES)
def test_a_model_that_it_cannot_serve_is_batched_layer_by_layer(name):
    policy = check(build(OBSTACLES[name]), set())
    assert any("layer by layer" in note.remark for note in policy.report().notes)


def test_a_write_that_stock_pytorch_refuses_is_refused():
    model = build(lambda m, x: normed(m, x).relu().sub_(1))
    with pytest.raises(RuntimeError, match="inplace operation"):
        maml.meta_backward(model, mse, *regression_tasks(IMAGE))


@pytest.mark.parametrize("tasks", [1, 3])
@pytest.mark.parametrize("steps", [0, 2])
@pytest.mark.parametrize("scale", [[-1.0, -0.5, -2, -1], [0.0] * 4, [1.0, 0.0, -1.0, -0.0]], ids=str)
@pytest.mark.usefixtures("lone_tasks_are_batched")
def test_scales_of_any_sign(scale, steps, tasks):
    model = build(block, scale=scale)
    check(model, BOTH, regression_tasks(IMAGE, tasks), steps=steps)
    assert model[0].norm.weight.grad.abs().min() > 1e-7


@pytest.mark.parametrize(
    "layer",
    [
        nn.MaxPool2d(3, 1),
        nn.MaxPool2d(3, 2, 1),
        nn.MaxPool2d(2, ceil_mode=True),
        nn.MaxPool2d((3, 2), (2, 1), (1, 0), (1, 2), ceil_mode=True),
        nn.MaxPool2d((7, 6)),
        nn.MaxPool2d(1),
    ],
    ids=str,
)
@pytest.mark.parametrize("channels", [1, 3])
def test_pools_of_any_geometry(layer, channels):
    scale = [-1.0, 0.5, 0.0][:channels]
    check(build(lambda m, x: m.p(normed(m, x).relu()), p=layer, channels=channels, scale=scale), BOTH)


@pytest.mark.parametrize("scale", [[1.0] * 4, [1.0, -1.0, 0.0, -2.0]], ids=str)
def test_ties_on_a_blank_background_go_to_the_same_pixel(scale):
    sets = regression_tasks(IMAGE)
    for x, _ in sets:
        x[..., 2:, :] = 0
        x.requires_grad_()
    # Only the images' own gradient tells which of two equal patches was chosen.
    check(build(block, scale=scale), BOTH, sets, leaves=[x for x, _ in sets])


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("name", ["plain", "no norm"])
def test_a_value_that_is_not_finite_spoils_its_own_task_only(name, value):
    model, sets = build(HABITS[name][0], scale=[1.0, -1.0, 0.0, 1.0]), regression_tasks(IMAGE)
    sets[1][0][1, 0, :, 3, 3] = value
    losses, outputs = reference(model, mse, *sets, lr=0.05)
    with maml.Policy() as policy:
        result = maml.meta_backward(model, mse, *sets, lr=0.05)
    assert POOL in shortcuts(policy)
    assert losses.isnan().tolist() == [False, True, False]
    torch.testing.assert_close(result.outputs, torch.stack(outputs), equal_nan=True, **TOLERANCE)


class PerStepNorm(nn.Module):
    """Keeps several sets of running statistics in one buffer, as MAML++ does."""

    def __init__(self, call=F.batch_norm):
        super().__init__()
        self.call = call
        self.register_buffer("means", torch.zeros(3, 4))
        self.register_buffer("variances", torch.ones(3, 4))

    def forward(self, x):
        return self.call(x, self.mean, self.var, None, None, True, 0.3, 1e-5)

    def _select(self):
        self.mean, self.var = self.means[1], self.variances[1]


def per_step(m, x):
    m.norm._select()
    return block(m, x)


def aten(function):
    return lambda x, mean, var, scale, shift, *rest: function(x, scale, shift, mean, var, *rest, False)


NORMS = {
    "default": (block, lambda: nn.BatchNorm2d(4), BOTH),
    "cumulative": (block, lambda: nn.BatchNorm2d(4, momentum=None), BOTH),
    "bare": (block, lambda: nn.BatchNorm2d(4, affine=False, momentum=0.7, eps=0.1), BOTH),
    "untracked": (block, lambda: nn.BatchNorm2d(4, track_running_stats=False), BOTH),
    "untracked eval": (block, lambda: nn.BatchNorm2d(4, track_running_stats=False).eval(), BOTH),
    "eval": (block, lambda: nn.BatchNorm2d(4).eval(), {POOL}),
    "run twice, moved once": (HABITS["all reused in a list"][0], lambda: nn.BatchNorm2d(4), BOTH),
    "called twice": (HABITS["norm twice"][0], lambda: nn.BatchNorm2d(4, momentum=None), BOTH),
    "result unused": (lambda m, x: [m.conv(x), normed(m, x)][0], lambda: nn.BatchNorm2d(4), {BIAS}),
    "read at once": (
        lambda m, x: [normed(m, x), m.norm.running_mean.sum() + 0][1] * m.conv(x),
        lambda: nn.BatchNorm2d(4),
        {BIAS},
    ),
    "part of a buffer": (per_step, PerStepNorm, BOTH),
    "part of a buffer, instance norm": (per_step, lambda: PerStepNorm(F.instance_norm), {POOL}),
    "part of a buffer, torch.batch_norm": (per_step, lambda: PerStepNorm(aten(torch.batch_norm)), {POOL}),
    "part of a buffer, torch.instance_norm": (
        per_step,
        lambda: PerStepNorm(aten(torch.instance_norm)),
        {POOL},
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", NORMS)
def test_running_statistics(name):
    wiring, norm, expected = NORMS[name]
    model, sets = build(wiring, norm=norm()), regression_tasks(IMAGE)
    check(model, expected, sets)
    copies = [deepcopy(model) for _ in range(3)]
    for copy, x in zip(copies, sets[0][0], strict=True):
        copy(x)
    maml.meta_backward(model, mse, *sets, steps=2, lr=0.05, update_buffers=True)
    for key, buffer in model.named_buffers():
        mean = torch.stack([copy.get_buffer(key).double() for copy in copies]).mean(0)
        torch.testing.assert_close(buffer.double(), mean, **TOLERANCE)


@pytest.mark.parametrize("first_order", [False, True])
def test_the_bias_that_is_left_out_gets_zeros(first_order):
    model = build(block)
    rates = {name: torch.full_like(p, 0.05).requires_grad_() for name, p in model.named_parameters()}
    check(model, BOTH, first_order=first_order, lr=rates, leaves=list(rates.values()))
    assert torch.equal(rates["0.conv.bias"].grad, torch.zeros(4))
    assert torch.equal(model[0].conv.bias.grad, torch.zeros(4))


def test_a_bias_that_is_not_a_number_is_not_hidden():
    model = build(block)
    model[0].conv.bias.data[0] = torch.nan
    with maml.Policy() as policy:
        assert maml.meta_backward(model, mse, *regression_tasks(IMAGE)).losses.isnan().all()
    assert shortcuts(policy) == BOTH


@pytest.mark.parametrize("channels", [1, 4])
@pytest.mark.parametrize("how", ["frozen", "not adapted"])
@pytest.mark.parametrize("part", ["conv.bias", "conv.weight", "conv", "norm.weight", "norm", "0."])
def test_parameters_that_tasks_share(part, how, channels):
    model = build(block, channels=channels)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(how != "frozen" or part not in name)
    rates = {name: 0 if part in name else 0.05 for name, _ in model.named_parameters()}
    check(model, BOTH, lr=rates)


def test_features_returned_beside_the_logits():
    def wiring(m, x):
        c = m.conv(x)
        r = m.norm(c).relu()
        return pool(r).mean((2, 3))[:, :2], {"conv": c, "relu": r, "last": m.conv(-x).relu()}

    model, sets = build(block)[0], regression_tasks(IMAGE)
    model.wiring = wiring
    losses, outputs = reference(model, lambda out, y: mse(out[0], y), *sets, lr=0.05)
    with maml.Policy() as policy:
        result = maml.meta_backward(model, lambda out, y: mse(out[0], y), *sets, lr=0.05)
    assert shortcuts(policy) == BOTH
    torch.testing.assert_close(result.losses, losses, **TOLERANCE)
    torch.testing.assert_close(per_task(result.outputs), outputs, **TOLERANCE)


def test_a_penalty_on_the_outputs_that_forward_hooks_keep():
    @maml.Objective
    def penalised(model, batch):
        kept = []
        with (
            model[0].conv.register_forward_hook(lambda module, x, y: kept.append(y)),
            model[0].norm.register_forward_hook(lambda module, x, y: kept.extend((*x, y))),
        ):
            return mse(model(batch[0]), batch[1]) + sum(y.pow(3).mean() for y in kept)

    check(build(block), BOTH, loss=penalised)


def test_an_output_kept_beyond_the_call_says_so():
    model, kept = build(block), []
    model[0].conv.register_forward_hook(lambda module, x, y: kept.append(y))
    maml.meta_backward(model, mse, *regression_tasks(IMAGE))
    with pytest.raises(Exception, match="after its call"):
        kept[-1].sum()


@pytest.mark.parametrize("name", ["tensor hook", "backward hook"])
def test_what_needs_the_graph_runs_one_task_at_a_time(name):
    hooked = between(lambda x: x.requires_grad and x.register_hook(lambda g: g * 2))
    model = build(hooked if name == "tensor hook" else block, norm=nn.BatchNorm2d(4))
    if name == "backward hook":
        model[0].norm.register_full_backward_hook(lambda module, into, out: (into[0] * 2,))
    with pytest.warns(maml.PolicyWarning, match="not batched"):
        check_meta_backward(model, mse, *regression_tasks(IMAGE), lr=0.05, batched=False)


def test_meta_evaluate():
    model, sets = build(block, scale=[1.0, -1.0, 0.0, 2.0]), regression_tasks(IMAGE)
    with maml.Policy() as policy:
        result = maml.meta_evaluate(model, mse, *sets, steps=2, lr=0.05)
    assert shortcuts(policy) == BOTH
    expected = [reference(model, mse, *sets, steps=steps, lr=0.05)[0] for steps in range(3)]
    torch.testing.assert_close(result.step_losses, torch.stack(expected), **TOLERANCE)


@pytest.mark.parametrize("inplace", [False, True])
def test_dropout_between_the_layers(inplace):
    model = build(
        lambda m, x: F.dropout(pool(F.dropout2d(normed(m, x), 0.3, True, inplace).relu()), 0.3, True, inplace)
    )
    sets = regression_tasks(IMAGE)

    def run(model):
        torch.manual_seed(1)
        return maml.meta_backward(model, mse, *sets, lr=0.05).loss

    with maml.Policy() as policy:
        run(model)
    assert_batched(policy)
    assert shortcuts(policy) == (set() if inplace else BOTH)
    check_finite_differences(lambda: run(deepcopy(model)), trainable(model))


@pytest.mark.parametrize(
    "layers", [("conv",), ("conv", "norm"), ("norm", "relu", "pool"), ("pool",)], ids=str
)
def test_each_layer_runs_under_the_autocast_that_it_was_called_in(layers):
    inner = under(lambda: torch.autocast("cpu", torch.bfloat16), *layers)
    model = build(block).float()
    model[0].wiring = lambda m, x: (y := inner(m, x)).float() + y.dtype.itemsize / 8
    sets = [(x.float(), y.float()) for x, y in regression_tasks(IMAGE)]
    with maml.Policy() as policy:
        result = maml.meta_backward(model, mse, *sets, lr=0.01)
    assert_batched(policy)
    assert "layer by layer" not in str(policy.report())
    torch.testing.assert_close(result.losses, reference(model, mse, *sets, lr=0.01)[0], rtol=0.02, atol=0)


def test_the_work_is_really_left_out():
    model, x = build(block), torch.randn(3, 4, *IMAGE)
    model[0].norm.track_running_stats = False

    def one_task(x):
        with Lookahead(3) as axis:
            y = model[0](x)
        return axis.finish(y)

    with maml.Policy("cudnn"), Recorder() as recorder:
        torch.func.vmap(one_task)(x)
    (convolution,) = recorder.convolutions()
    assert convolution.args[2] is None
    sizes = [call.args[0].shape[2:] for call in recorder.calls if call.name in ("native_batch_norm", "relu_")]
    assert sizes == [(3, 3)] * 2


def test_torchvision_resnet():
    resnet = pytest.importorskip("torchvision.models.resnet")
    model = resnet.ResNet(resnet.BasicBlock, [2, 1, 1, 1], num_classes=2, zero_init_residual=True)
    # The wide stages repeat the second, at many times the cost.
    model.layer3, model.layer4, model.fc = nn.Identity(), nn.Identity(), nn.Linear(128, 2)
    assert shortcuts(check_meta_backward(model, mse, *regression_tasks((3, 12, 12), 2), lr=0.01)[1]) == {POOL}


@pytest.mark.parametrize("batch_norm", [False, True])
def test_torchvision_vgg(batch_norm):
    vgg = pytest.importorskip("torchvision.models.vgg")
    features = vgg.make_layers([4, "M", 6, 6, "M", 8, "M"], batch_norm)
    model = nn.Sequential(features, nn.Flatten(), nn.Linear(8, 2))
    check(model, BOTH if batch_norm else {POOL}, regression_tasks((3, 9, 8)))


@pytest.mark.cuda
@pytest.mark.parametrize("route", ["auto", "cudnn"])
def test_a_pool_after_a_plain_norm_waits_for_no_gpu(route):
    torch.manual_seed(0)
    layers = nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(12, 2)
    model = nn.Sequential(*layers).double().cuda()
    model[1].weight.data[1] = -1
    support, query = ([t.double().cuda() for t in batch] for batch in regression_tasks((2, 6, 6)))
    check_meta_backward(model, mse, tuple(support), tuple(query))
    with maml.Policy(route) as policy, counting_waits() as waits:
        maml.meta_backward(model, mse, tuple(support), tuple(query))
    assert not waits
    assert any("ran with the norm" in note.remark for note in policy.report().notes)
