"""Awkward models, subsets of parameters, and models that change between products."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import maml
from tests.curvature import cases
from tests.curvature.cases import assert_multiplies_like, dense_hessian, flat, labelled, mlp, random_vector

CE = F.cross_entropy
DENSE = {maml.Hessian: dense_hessian, maml.GaussNewton: cases.dense_gauss_newton}


class Checkpointed(nn.Sequential):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


def tied_frozen_and_unused():
    model = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3))
    model[2].weight = model[0].weight
    model[0].bias.requires_grad_(False)
    model.unused = nn.Parameter(torch.ones(2))
    return model


AWKWARD = {
    "tied, frozen and unused": tied_frozen_and_unused,
    "checkpointed": lambda: Checkpointed(*mlp(nn.BatchNorm1d(4))),
    "batch norm": lambda: mlp(nn.BatchNorm1d(4)),
}


@pytest.mark.parametrize("kind", DENSE)
@pytest.mark.parametrize("name", AWKWARD)
def test_awkward_models_are_right_and_left_as_they_were(name, kind):
    model, batches = AWKWARD[name]().double(), [labelled(5), labelled(3)]
    dense, before = DENSE[kind](model, batches), copy.deepcopy(model.state_dict())
    for budget in (None, 0):
        matrix = kind(model, CE, batches, memory_budget=budget)
        for _ in range(2):
            assert_multiplies_like(matrix, model, dense)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert all(p.grad is None for p in model.parameters())


def test_layers_that_write_to_their_input_weights_or_buffers():
    models = [
        (nn.Sequential(nn.ELU(inplace=True), nn.utils.spectral_norm(nn.Linear(3, 3))), labelled(4)),
        (nn.Sequential(nn.Embedding(3, 3, max_norm=0.5), nn.Linear(3, 3)), (labelled(4)[1],) * 2),
    ]
    for model, batch in models:
        vector = random_vector(model.double())
        expected = maml.hvp(model, CE, copy.deepcopy(batch), vector)
        before = copy.deepcopy((batch, model.state_dict()))
        torch.testing.assert_close(maml.Hessian(model, CE, [batch, batch]) @ vector, expected)
        torch.testing.assert_close((batch, model.state_dict()), before, rtol=0, atol=0)


@pytest.mark.parametrize("kind", DENSE)
@pytest.mark.parametrize(
    ("parameters", "names"),
    [
        ("2", ["2.weight", "2.bias"]),
        ("*.bias", ["0.bias", "2.bias"]),
        (["2.bias", "0.w*"], ["0.weight", "2.bias"]),
    ],
)
def test_a_subset_is_a_block_of_the_whole(kind, parameters, names):
    model, batch = mlp(), labelled(6)
    inside = flat({name: torch.full(p.shape, name in names) for name, p in model.named_parameters()})
    matrix = kind(model, CE, batch, parameters=parameters)
    assert matrix.parameter_names == names
    assert_multiplies_like(matrix, model, DENSE[kind](model, [batch])[inside][:, inside])
    with pytest.raises(maml.UserError, match="not among the chosen"):
        matrix @ random_vector(model)


def test_choosing_tied_unused_frozen_and_unknown_parameters():
    def hessian(parameters):
        return maml.Hessian(tied_frozen_and_unused().double(), CE, labelled(4), parameters=parameters)

    assert hessian("2.weight").parameter_names == ["0.weight"]
    assert hessian("unused").top_eigenpairs(2).values.tolist() == [0, 0]
    for wrong, message in [("0.bias", "frozen"), ("2.bais", "mean '2.bias'"), ([], "empty"), ([1], "names")]:
        with pytest.raises(maml.UserError, match=message):
            hessian(wrong)


def test_layers_go_by_their_modules():
    trace = cases.case("weight norm", maml.Hessian).matrix.trace(probes=2)
    assert list(trace.per_layer) == ["0", "3"]


CHANGES = {
    "a step": lambda model, loss, x: model[0].weight.detach().mul_(2),
    "a write through data": lambda model, loss, x: model[0].weight.data.neg_(),
    "a frozen weight": lambda model, loss, x: model[0].bias.data.add_(1),
    "a new layer": lambda model, loss, x: model.__setitem__(2, nn.Sigmoid()),
    "a buffer": lambda model, loss, x: model[1].running_mean.data.add_(1),
    "the mode": lambda model, loss, x: model.train(),
    "a setting": lambda model, loss, x: setattr(model[1], "eps", 1.0),
    "freezing": lambda model, loss, x: model[1].requires_grad_(False),
    "the loss": lambda model, loss, x: setattr(loss, "label_smoothing", 0.5),
    "the batch": lambda model, loss, x: x.mul_(2),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("change", CHANGES)
def test_a_kept_graph_is_never_stale(change, dtype):
    model, loss, (x, y) = mlp(nn.BatchNorm1d(4)).to(dtype).eval(), nn.CrossEntropyLoss(), labelled(6)
    batch = x.to(dtype), y
    model[0].bias.requires_grad_(False)
    matrix = maml.Hessian(model, loss, batch)
    matrix @ random_vector(model)
    CHANGES[change](model, loss, batch[0])
    vector = random_vector(model)
    torch.testing.assert_close(matrix @ vector, maml.hvp(model, loss, batch, vector))


def test_dropout_that_is_turned_on_later_is_found():
    model = mlp(nn.Dropout()).eval()
    matrix = maml.Hessian(model, CE, labelled(6))
    model.train()
    with pytest.raises(maml.UserError, match="does not repeat"):
        matrix.trace()


def test_products_follow_the_active_policy():
    found = cases.case("convolutional", maml.Hessian)
    found.matrix @ random_vector(found.model)
    with maml.Policy("native") as policy:
        assert_multiplies_like(found.matrix, found.model, found.dense)
    assert policy.report().calls_by_route["native"] >= 4


def test_an_objective_that_holds_the_parameters():
    model, batch = mlp(), labelled(6)
    held = list(model.parameters())

    def decayed(model, batch):
        output = model(batch[0])
        return CE(output, batch[1]) + sum(p.square().sum() for p in held), output

    dense = dense_hessian(model, [batch])
    matrix = maml.Hessian(model, maml.Objective(decayed), batch)
    assert_multiplies_like(matrix, model, dense + 2 * torch.eye(len(dense)))
    matrix = maml.GaussNewton(model, maml.Objective(decayed), batch)
    assert_multiplies_like(matrix, model, cases.dense_gauss_newton(model, [batch]))
    with pytest.raises(maml.UserError, match=r"return \(loss, output\)"):
        maml.GaussNewton(model, maml.Objective(lambda *args: decayed(*args)[0]), batch).trace()


def test_gauss_newton_with_one_output_computed_from_another():
    class Both(nn.Sequential):
        def forward(self, x):
            hidden = self[0](x)
            return {"hidden": hidden, "logits": self[2](self[1](hidden)), "count": len(x)}

    model, (x, y) = Both(*mlp()), labelled(4)
    j = cases.jacobian(lambda m: torch.cat([m(x)["hidden"], m(x)["logits"]], dim=1), model)
    matrix = maml.GaussNewton(
        model, lambda out, _: (out["hidden"] ** 2).sum() + (out["logits"] ** 2).sum(), (x, y)
    )
    assert_multiplies_like(matrix, model, 2 * j.T @ j)


class Cast(nn.Linear):
    def forward(self, x):
        return super().forward(x.to(self.weight))


@pytest.mark.parametrize(
    ("first", "second", "error"),
    [(torch.float32, torch.float64, 1e-4), (torch.bfloat16, torch.bfloat16, 0.03)],
)
def test_mixed_and_short_dtypes(first, second, error):
    model = nn.Sequential(Cast(3, 4).to(first), nn.Tanh(), Cast(4, 3).to(second))
    batches = [labelled(5), labelled(3)]
    pairs = maml.Hessian(model, CE, batches).top_eigenpairs()
    assert [v.dtype for v in pairs.vectors[0].values()] == [first, first, second, second]
    expected = torch.linalg.eigvalsh(dense_hessian(model.double(), batches))[-1].item()
    assert pairs.converged
    assert pairs.values.item() == pytest.approx(expected, rel=error)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_with_gradients_turned_off(mode):
    model, batch = mlp(), labelled(6)
    dense = dense_hessian(model, [batch])
    with mode():
        matrix = maml.Hessian(model, CE, [t.clone() for t in batch])
        assert_multiplies_like(matrix, model, dense)
        assert matrix.top_eigenpairs().values.item() == pytest.approx(torch.linalg.eigvalsh(dense)[-1].item())


def test_wrong_vectors_and_products_that_are_not_finite_are_named():
    model = nn.Linear(3, 3, bias=False).double()
    matrix = maml.Hessian(model, lambda out, _: (0 * out).sqrt().sum(), labelled(4))
    with pytest.raises(maml.UserError, match=r"weight has shape \(2, 3\)"):
        matrix @ {"weight": torch.ones(2, 3)}
    with pytest.raises(maml.UserError, match="'wieght'"):
        matrix @ [{"weight": torch.ones(3, 3)}, {"wieght": torch.ones(3, 3)}]
    with pytest.raises(maml.UserError, match="not finite in weight"):
        matrix.top_eigenpairs()


@pytest.mark.cuda
def test_a_model_on_a_gpu_with_batches_on_the_host():
    found = cases.case("recurrent", maml.Hessian)
    matrix = maml.Hessian(copy.deepcopy(found.model).cuda(), CE, found.batches)
    torch.testing.assert_close(matrix.top_eigenpairs(2).values, found.matrix.top_eigenpairs(2).values)
    assert matrix.trace(probes=3).estimate == pytest.approx(found.matrix.trace(probes=3).estimate)


@pytest.mark.parametrize("kind", DENSE)
def test_a_stock_loss_gets_the_logits_of_a_model_that_returns_a_dict(kind):
    plain = nn.Sequential(nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, 2)).double()
    keyed = copy.deepcopy(plain)
    keyed.register_forward_hook(lambda module, inputs, output: {"logits": output})
    batches = [(torch.randn(4, 2, dtype=torch.float64), torch.tensor([0, 1, 1, 0]))]
    vector = {name: torch.randn_like(p) for name, p in plain.named_parameters()}
    torch.testing.assert_close(kind(keyed, CE, batches) @ vector, kind(plain, CE, batches) @ vector)
