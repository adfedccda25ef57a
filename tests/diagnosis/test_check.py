import copy
import dataclasses
import random
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd.function import once_differentiable
from torch.nn.utils import parametrizations

import maml


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


class Apply(nn.Module):
    def __init__(self, fn):
        super().__init__()
        self.fn = fn

    def forward(self, x):
        return self.fn(x)


class Residual(nn.Sequential):
    def forward(self, x):
        return F.relu(x + super().forward(x))


def sine(backward):
    class Sine(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.sin()

    Sine.backward = staticmethod(backward)
    return Sine.apply


def cosine(ctx):
    return ctx.saved_tensors[0].cos()


RIGHT = sine(lambda ctx, g: g * cosine(ctx))
FAULTY = {
    "1 % off": sine(lambda ctx, g: g * (1.01 * cosine(ctx) - 0.01 * cosine(ctx).detach())),
    "no curvature": sine(lambda ctx, g: g * cosine(ctx).detach()),
    "cut from the later layers": sine(lambda ctx, g: g.detach() * cosine(ctx)),
    "once differentiable": sine(once_differentiable(lambda ctx, g: g * cosine(ctx))),
}


def rows():
    return torch.randn(5, 4), torch.randn(5, 4)


def around(layer):
    return nn.Sequential(nn.Linear(4, 4), layer, nn.Linear(4, 4))


def resnet(activation=None, blocks=3):
    def block(middle):
        return Residual(nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4), middle, nn.BatchNorm2d(4))

    body = [block(activation if activation and i == 1 else nn.ReLU(inplace=True)) for i in range(blocks)]
    nn.init.zeros_(body[0][3].weight)
    stem = nn.Conv2d(1, 4, 3, bias=False), nn.ReLU(), nn.MaxPool2d(2)
    return nn.Sequential(*stem, nn.Sequential(*body), nn.Dropout(0.3), nn.Flatten(), nn.Linear(64, 3))


def strokes():
    """Mostly blank, so that many units sit exactly on a kink."""
    return (torch.rand(4, 1, 10, 10) > 0.95).float(), torch.tensor([0, 1, 2, 0])


def assert_healthy(model, loss_fn, batch):
    result = maml.check(model, loss_fn, batch)
    assert result.ok, result
    assert result.stock.ok, result
    assert result.policy.layers == result.stock.layers == ()


@pytest.mark.parametrize("training", [True, False])
def test_a_resnet_on_its_kinks_gets_no_false_alarm(training):
    assert_healthy(resnet(Apply(RIGHT)).train(training), F.cross_entropy, strokes())


def test_steps_that_cross_kinks_give_no_false_alarm():
    # So many kinks that every long step crosses some.
    offsets = torch.linspace(-1e-3, 1e-3, 20_000, dtype=torch.float64)
    model = nn.Sequential(
        nn.Linear(1, 1, bias=False), Apply(lambda x: (x - 1 + 5e-4 + offsets).relu().mean(1))
    )
    nn.init.ones_(model[0].weight)
    assert_healthy(model, F.mse_loss, (torch.ones(1, 1), torch.ones(1)))


@pytest.mark.parametrize(
    "layer",
    [
        lambda: parametrizations.spectral_norm(nn.Linear(4, 4)),
        lambda: nn.utils.spectral_norm(nn.Linear(4, 4)),
        lambda: Apply(lambda x: x.float().softmax(1, dtype=torch.float32) @ torch.eye(4)),
        lambda: Apply(lambda x, held=torch.eye(4): x.type(torch.FloatTensor).tanh() @ held),  # noqa: B008
        lambda: Apply(lambda x: x * random.random() + torch.randn_like(x)),
    ],
    ids=["spectral norm", "old spectral norm", "casts", "float32 constant", "noise"],
)
def test_healthy_habits_get_no_false_alarm(layer):
    loss_fn = nn.CrossEntropyLoss(weight=torch.rand(4))
    assert_healthy(around(layer()), loss_fn, (rows()[0], torch.tensor([0, 1, 2, 3, 0])))


def test_a_hessian_of_zero_is_right():
    assert_healthy(nn.Linear(4, 4), lambda output, _: output.mean(), rows())


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTY)
def test_a_faulty_function_deep_in_a_model_is_named(fault):
    result = maml.check(resnet(Apply(FAULTY[fault])), F.cross_entropy, strokes())
    assert not result.ok
    assert not result
    assert result.stock.status == "wrong"
    assert result.policy.status == "raises"
    assert result.policy.layers == result.stock.layers == ("3.1.2",)
    assert "at fault: 3.1.2 (Apply)" in str(result)
    assert "first derivative" not in str(result)


@pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")
@pytest.mark.parametrize(
    ("layer", "status", "name"),
    [
        (lambda: parametrizations.weight_norm(nn.Linear(4, 4)), "wrong", "1"),
        (lambda: nn.utils.weight_norm(nn.Linear(4, 4)), "wrong", "1"),
        (nn.Hardsigmoid, "raises", "1"),
        (lambda: nn.TransformerEncoderLayer(4, 2, 8, dropout=0), "raises", "1.self_attn"),
    ],
    ids=["weight norm", "old weight norm", "hardsigmoid", "attention"],
)
def test_what_the_policy_mends_is_blamed_in_stock_only(layer, status, name):
    with maml.Policy("stock"):
        result = maml.check(around(layer()), F.mse_loss, rows())
    assert (result.stock.status, result.stock.layers) == (status, (name,))
    assert result.ok, result


def test_every_fault_is_named_the_loss_included():
    fault = FAULTY["no curvature"]
    model = nn.Sequential(around(Apply(fault)), nn.Tanh(), Apply(fault))
    result = maml.check(model, lambda output, targets: fault(output - targets).mean(), rows())
    assert result.policy.layers == ("0.1", "2", "the loss")


def test_a_fault_outside_any_layer_falls_to_the_model_or_the_objective():
    class Own(nn.Sequential):
        def forward(self, x):
            return FAULTY["1 % off"](super().forward(x))

    assert maml.check(Own(nn.Linear(4, 4)), F.mse_loss, rows()).policy.layers == ("the model",)
    objective = maml.Objective(lambda model, batch: FAULTY["1 % off"](model(batch["x"])).mean())
    assert maml.check(nn.Linear(4, 4), objective, {"x": rows()[0]}).policy.layers == ("the loss",)


def test_a_straight_through_estimator_is_explained():
    result = maml.check(around(Apply(lambda x: x + (x.sign() - x).detach())), F.mse_loss, rows())
    assert result.policy.layers == ("1",)
    assert "the first derivative is off too" in result.policy.message


def test_an_error_in_the_forward_pass_is_reported():
    result = maml.check(around(nn.Linear(3, 4)), F.mse_loss, rows())
    assert (result.policy.status, result.policy.layers) == ("raises", ("1",))
    assert re.search("RuntimeError: (addmm: )?mat1 and mat2", str(result))


def test_a_loss_that_does_not_repeat_is_inconclusive():
    stream = random.Random(0)
    result = maml.check(around(Apply(lambda x: x * stream.random())), F.mse_loss, rows())
    assert (result.ok, result.policy.status, result.policy.layers) == (False, "inconclusive", ("1",))
    assert "does not repeat" in result.policy.message


def test_nan_is_never_ok():
    assert (
        maml.check(around(Apply(lambda x: x * torch.nan)), F.mse_loss, rows()).policy.status == "inconclusive"
    )
    result = maml.check(around(Apply(lambda x: (x * 0).sqrt())), F.mse_loss, rows())
    assert (result.policy.status, result.policy.layers) == ("wrong", ("1",))


def test_nothing_of_the_users_is_touched():
    model = nn.Sequential(nn.ReLU(inplace=True), nn.BatchNorm1d(4), nn.Dropout(), Apply(FAULTY["1 % off"]))
    model.append(parametrizations.spectral_norm(nn.Linear(4, 4)))
    batch = [tensor.double() for tensor in rows()]
    before = copy.deepcopy((model.state_dict(), batch, torch.get_rng_state()))
    with torch.inference_mode():
        result = maml.check(model, F.mse_loss, batch)
    assert result.policy.layers == ("3",)
    torch.testing.assert_close((model.state_dict(), batch, torch.get_rng_state()), before, rtol=0, atol=0)
    assert all(p.grad is None for p in model.parameters())
    assert all(m.training and not m._forward_hooks and not m._forward_pre_hooks for m in model.modules())
    with pytest.raises(dataclasses.FrozenInstanceError):
        result.stock = result.policy


@pytest.mark.parametrize(
    ("trainable", "loss_fn", "batch", "message"),
    [
        (False, F.mse_loss, [torch.ones(4)] * 2, "nothing to check"),
        (True, F.mse_loss, torch.ones(4), "must be a pair"),
        (True, nn.MSELoss, [torch.ones(4)] * 2, "is a class"),
        (True, torch.sub, [torch.ones(4)] * 2, "one number"),
        (True, lambda output, _: output.detach().sum(), [torch.ones(4)] * 2, "does not depend"),
    ],
)
def test_bad_arguments_are_raised(trainable, loss_fn, batch, message):
    with pytest.raises(maml.UserError, match=message):
        maml.check(nn.Linear(4, 4).requires_grad_(trainable), loss_fn, batch)


class Table(nn.Module):
    def __init__(self, look_up):
        super().__init__()
        self.look_up, self.weight = look_up, nn.Parameter(torch.randn(5, 4))

    def forward(self, indices):
        return self.look_up(indices, self.weight)


INDICES = torch.tensor([[0, 2], [4, 1], [2, 0]])


@pytest.mark.parametrize(
    "table",
    [
        lambda: nn.Embedding(5, 4, padding_idx=0),
        lambda: nn.Embedding(5, 4, padding_idx=-1, max_norm=2.0),
        lambda: nn.EmbeddingBag(5, 4, padding_idx=0, max_norm=2.0),
        lambda: Table(lambda indices, weight: F.embedding(indices, 2 * weight, -1) @ weight[1:]),
        lambda: Table(lambda indices, weight: torch.embedding(weight, indices, 2)),
    ],
)
def test_rows_that_an_embedding_holds_fixed_get_no_false_alarm(table):
    def loss_fn(output, _):
        return output.square().mean()

    assert maml.check(nn.Sequential(table(), nn.Tanh(), nn.Linear(4, 2)), loss_fn, (INDICES, None)).ok
    faulty = nn.Sequential(table(), Apply(FAULTY["1 % off"]), nn.Linear(4, 2))
    assert maml.check(faulty, loss_fn, (INDICES, None)).policy.layers == ("1",)


def with_a_cost_of_zero_biases(cost):
    model = around(nn.ReLU())
    nn.init.zeros_(model[2].bias)
    return maml.check(model, maml.Objective(lambda m, b: F.mse_loss(m(b[0]), b[1]) + cost(m[2].bias)), rows())


def test_a_squared_norm_at_zero_is_wrong_in_stock_only():
    result = with_a_cost_of_zero_biases(lambda bias: bias.norm() ** 2)
    assert (result.policy.status, result.stock.status) == ("ok", "wrong")


@pytest.mark.filterwarnings("ignore::maml.PolicyWarning")
@pytest.mark.parametrize(
    ("cost", "reason"),
    [
        (lambda bias: bias.norm(), "in norm"),
        (lambda bias: bias.square().sum().sqrt() ** 2, "a derivative is not"),
        (lambda bias: (bias * bias.sign()).square().sum(), "off by"),
    ],
)
def test_a_fault_only_at_the_given_weights_is_found(cost, reason):
    verdict = with_a_cost_of_zero_biases(cost).policy
    assert verdict.status == "wrong"
    assert "at these very weights" in verdict.message
    assert reason in verdict.message


def test_a_smooth_function_of_a_zero_norm_is_reported_as_refused():
    verdict = with_a_cost_of_zero_biases(lambda bias: bias.norm().cos()).policy
    assert verdict.status == "raises"
    assert "zero vector" in verdict.message


@pytest.mark.parametrize("cost", [torch.abs, torch.relu, lambda bias: bias.relu() ** 2])
def test_a_kink_of_single_numbers_at_the_given_weights_is_no_fault(cost):
    assert with_a_cost_of_zero_biases(lambda bias: cost(bias).sum()).ok


def test_a_stock_loss_gets_the_logits_of_a_model_that_returns_a_dict():
    model = nn.Sequential(nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, 2))
    model.register_forward_hook(lambda module, inputs, output: {"logits": output})
    batch = torch.linspace(-1, 1, 8).view(4, 2), torch.tensor([0, 1, 1, 0])
    assert maml.check(model, F.cross_entropy, batch).ok


class _Around(nn.Linear):
    def __init__(self, fn):
        super().__init__(4, 4)
        self.fn = fn

    def forward(self, x):
        return self.fn(super().forward(x))


def _check_around(fn):
    return maml.check(_Around(fn), nn.MSELoss(), (torch.randn(8, 4), torch.randn(8, 4)))


@pytest.mark.parametrize(("cut", "status"), [(torch.clone, "ok"), (torch.detach, "wrong")])
def test_a_checkpointed_block_that_casts_is_judged_by_its_derivatives(cut, status):
    def block(h):
        return h.float().sin() * cut(h)

    result = _check_around(lambda h: torch.utils.checkpoint.checkpoint(block, h, use_reentrant=False))
    assert (result.policy.status, result.stock.status) == (status, status)


@pytest.mark.parametrize(("cut", "status"), [(torch.clone, "ok"), (torch.detach, "wrong")])
def test_a_grouped_product_is_checked_in_float64(cut, status):
    ends = torch.tensor([3, 8], dtype=torch.int32)
    result = _check_around(lambda h: nn.functional.grouped_mm(h, cut(h).view(2, 4, 4), offs=ends))
    assert result.policy.status == status


def test_a_model_that_fails_only_in_float64_is_not_blamed():
    def narrow_only(h):
        if h.element_size() > 4:
            raise RuntimeError("no kernel for Double")
        return h.sin()

    verdict = _check_around(narrow_only).policy
    assert (verdict.status, verdict.layers) == ("inconclusive", ())
    assert "no kernel for Double" in verdict.message
