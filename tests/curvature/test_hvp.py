import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import maml
from tests.curvature.cases import random_vector
from tests.support.derivatives import assert_near


def differences(model, loss_of, vector, step=1e-6):
    """Central differences of stock PyTorch's gradient, on copies of the model."""

    def gradient(shift):
        moved = copy.deepcopy(model)
        parameters = [moved.get_parameter(name) for name in vector]
        for parameter, direction in zip(parameters, vector.values(), strict=True):
            parameter.data += shift * direction
        return [g.to_dense() for g in torch.autograd.grad(loss_of(moved), parameters, materialize_grads=True)]

    return [(a - b) / (2 * step) for a, b in zip(gradient(step), gradient(-step), strict=True)]


def assert_right(model, batch):
    vector = random_vector(model)
    product = maml.hvp(model, F.mse_loss, batch, vector)
    assert list(product) == list(vector)
    assert_near(
        product.values(), differences(model, lambda m: F.mse_loss(m(batch[0]), batch[1]), vector), 1e-7
    )
    return product


def convolutional():
    model = nn.Sequential(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.Tanh(), nn.Flatten(), nn.Linear(27, 2))
    return model.double(), (torch.randn(4, 2, 5, 5).double(), torch.randn(4, 2).double())


def rows():
    return torch.randn(5, 3).double(), torch.randn(5, 3).double()


def test_it_matches_differences_under_the_active_policy():
    assert_right(*convolutional())
    with maml.Policy("native") as policy:
        model, batch = convolutional()
        maml.hvp(model, F.mse_loss, batch, random_vector(model))
    assert policy.report().calls_by_route["native"] >= 4


def test_the_model_is_left_as_it_was():
    model, batch = convolutional()
    model[0].weight.grad = torch.ones_like(model[0].weight)
    model[0].weight.register_hook(lambda _: pytest.fail("the user's hook ran"))
    before = copy.deepcopy(model.state_dict())
    maml.hvp(model, F.mse_loss, batch, random_vector(model))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model[0].weight.grad.eq(1).all()
    assert all(p.grad is None for p in [*model.parameters()][1:])


def test_frozen_are_skipped_unused_get_zeros_and_tied_stay_tied():
    model = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3)).double()
    model[2].weight = model[0].weight
    model[0].bias.requires_grad_(False)
    model.unused = nn.Parameter(torch.ones(2).double())
    product = assert_right(model, rows())
    assert set(product) == {"unused", "0.weight", "2.bias"}
    assert not product["unused"].any()
    everything = {name: torch.ones_like(p) for name, p in model.named_parameters()}
    assert set(maml.hvp(model, F.mse_loss, rows(), everything)) == set(product)
    with pytest.raises(maml.UserError, match=r"'2.weight', which is tied to '0.weight'"):
        maml.hvp(model, F.mse_loss, rows(), everything | {"2.weight": torch.ones(3, 3)})


def test_a_linear_loss_gives_zeros():
    model = nn.Linear(3, 3).double()
    product = maml.hvp(model, lambda output, _: output.mean(), rows(), random_vector(model))
    assert [bool(entry.any()) for entry in product.values()] == [False, False]


def test_a_sparse_embedding_gives_a_dense_product():
    model = nn.Sequential(nn.Embedding(6, 3, sparse=True), nn.Tanh(), nn.Linear(3, 3)).double()
    assert not assert_right(model, (torch.tensor([0, 2, 2, 5, 1]), rows()[1]))["0.weight"].is_sparse


def test_a_checkpointed_block():
    class Checkpointed(nn.Sequential):
        def forward(self, x):
            return checkpoint(super().forward, x, use_reentrant=False)

    assert_right(Checkpointed(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3)).double(), rows())


@pytest.mark.parametrize("held", [False, True])
def test_weight_decay_counts_however_the_loss_reaches_the_parameters(held):
    model, batch = convolutional()
    vector, parameters = random_vector(model), list(model.parameters())

    def decayed(model, batch):
        decay = sum(p.square().sum() for p in (parameters if held else model.parameters()))
        return F.mse_loss(model(batch[0]), batch[1]) + decay

    plain = maml.hvp(model, F.mse_loss, batch, vector)
    expected = {name: plain[name] + 2 * vector[name] for name in vector}
    torch.testing.assert_close(maml.hvp(model, maml.Objective(decayed), batch, vector), expected)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_with_gradients_turned_off(mode):
    model, batch = convolutional()
    vector = random_vector(model)
    with mode():
        product = maml.hvp(model, F.mse_loss, [t.clone() for t in batch], copy.deepcopy(vector))
    torch.testing.assert_close(product, maml.hvp(model, F.mse_loss, batch, vector))


def test_results_are_detached_and_laid_out_like_the_parameters():
    model, batch = convolutional()
    vector = {name: v.float().requires_grad_() for name, v in random_vector(model).items()}
    model.to(memory_format=torch.channels_last)
    for name, entry in maml.hvp(model, F.mse_loss, batch, vector).items():
        parameter = model.get_parameter(name)
        assert (entry.stride(), entry.dtype, entry.requires_grad) == (
            parameter.stride(),
            torch.float64,
            False,
        )


@pytest.mark.parametrize(
    ("vector", "message"),
    [
        ([torch.ones(3, 3), torch.ones(3)], "must be a dict .* not a list"),
        ({"weight": torch.ones(3, 3)}, "no entry for bias"),
        ({"weight": torch.ones(3, 3), "bais": torch.ones(3)}, "'bais'.*Did you mean 'bias'"),
        ({"weight": torch.ones(3), "bias": torch.ones(3)}, r"weight has shape \(3,\).*\(3, 3\)"),
        ({"weight": torch.ones(3, 3), "bias": None}, "bias must be a tensor"),
    ],
)
def test_a_wrong_vector_is_named(vector, message):
    with pytest.raises(maml.UserError, match=message):
        maml.hvp(nn.Linear(3, 3).double(), F.mse_loss, rows(), vector)


def test_nothing_to_differentiate_is_an_error():
    model = nn.Linear(3, 3).double()
    with pytest.raises(maml.UserError, match="does not depend on any trainable"):
        maml.hvp(model, lambda output, _: output.detach().mean(), rows(), random_vector(model))
    with pytest.raises(maml.UserError, match="no parameter that requires grad"):
        maml.hvp(model.requires_grad_(False), F.mse_loss, rows(), {})


def test_a_layer_that_works_in_place_leaves_the_batch_alone():
    model = nn.Sequential(nn.LeakyReLU(0.5, inplace=True), nn.Linear(1, 1, bias=False))
    batch = (torch.tensor([[-6.0]]), torch.zeros(1, 1))
    for _ in range(2):
        assert maml.hvp(model, nn.MSELoss(), batch, {"1.weight": torch.ones(1, 1)})["1.weight"] == 18
    assert batch[0] == -6
