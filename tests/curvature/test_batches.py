"""Batches in every form, their weights, their memory, and losses that do not repeat."""

import itertools
import random
from collections import deque
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import DataLoader, TensorDataset

import maml
from maml.curvature import batches as batches_module
from tests.curvature.cases import assert_multiplies_like, dense_hessian, labelled, mlp, random_vector
from tests.support.live_bytes import LiveBytes

CE = F.cross_entropy
ON_PAIRS = maml.Objective(lambda model, batch: CE(model(batch[0]), batch[1]))
ON_DICTS = maml.Objective(lambda model, batch: CE(model(batch["x"]), batch["y"]))


def loader(x, y, **options):
    return DataLoader(TensorDataset(x, y), batch_size=5, **options)


def parts(x, y):
    return [(x[:2], y[:2]), (x[2:], y[2:])]


FORMS = {
    "one batch": lambda x, y: (CE, (x, y)),
    "one batch of a loader": lambda x, y: (CE, [x, y]),
    "positional inputs": lambda x, y: (CE, ((x,), y)),
    "list": lambda x, y: (CE, parts(x, y)),
    "tuple": lambda x, y: (CE, tuple(parts(x, y))),
    "an empty batch": lambda x, y: (CE, [(x[:0], y[:0]), *parts(x, y)]),
    "keyword inputs": lambda x, y: (CE, [({"input": a}, b) for a, b in parts(x, y)]),
    "loader": lambda x, y: (CE, loader(x, y)),
    "shuffled loader": lambda x, y: (CE, loader(x, y, shuffle=True)),
    "iterator": lambda x, y: (CE, iter(loader(x, y))),
    "objective, one batch": lambda x, y: (ON_PAIRS, (x, y)),
    "objective, one batch of a loader": lambda x, y: (ON_PAIRS, [x, y]),
    "objective, one batch of two matrices": lambda x, y: (
        maml.Objective(lambda model, batch: CE(model(batch[0]), batch[1][:, 0].long())),
        [x, y[:, None].double()],
    ),
    "objective, list": lambda x, y: (ON_PAIRS, parts(x, y)),
    "objective, one dict": lambda x, y: (ON_DICTS, {"x": x, "y": y}),
    "objective, dicts": lambda x, y: (ON_DICTS, [{"w": x[0], "x": a, "y": b} for a, b in parts(x, y)]),
    "objective, another pytree": lambda x, y: (ON_PAIRS, [deque(part) for part in parts(x, y)]),
    "objective, one index each": lambda x, y: (
        maml.Objective(lambda model, row: CE(model(x[row]), y[row])),
        list(range(len(x))),
    ),
    "objective, indices": lambda x, y: (
        maml.Objective(lambda model, rows: CE(model(x[rows]), y[rows])),
        [torch.arange(2), torch.arange(2, len(x))],
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_any_form_gives_the_hessian_of_the_mean_over_samples(form):
    model, (x, y) = mlp(), labelled(13)
    dense = dense_hessian(model, [(x, y)])
    for budget in (None, 0):
        matrix = maml.Hessian(model, *FORMS[form](x, y), memory_budget=budget)
        assert_multiplies_like(matrix, model, dense)
        assert matrix.loss == pytest.approx(CE(model(x), y).item())


@pytest.mark.parametrize("wrap", [lambda rows: rows, lambda rows: SimpleNamespace(rows=rows)])
def test_batches_that_show_no_tensor_need_their_sizes(wrap):
    def rows(batch):
        return getattr(batch, "rows", batch)

    model, (x, y) = mlp(), labelled(5)
    loss = maml.Objective(lambda model, batch: CE(model(x[rows(batch)]), y[rows(batch)]))
    batches = [wrap([0, 1]), wrap([2, 3, 4])]
    with pytest.raises(maml.UserError, match="batch_size="):
        maml.Hessian(model, loss, batches) @ random_vector(model)
    sized = maml.Hessian(model, loss, batches, batch_size=lambda batch: len(rows(batch)))
    assert_multiplies_like(sized, model, dense_hessian(model, [(x, y)]))


def test_sequences_with_time_in_front():
    model = nn.GRU(2, 2).double()
    x, y, vector = torch.randn(4, 7, 2).double(), torch.randn(4, 7, 2).double(), random_vector(model)

    def last(output, y):
        return F.mse_loss(output[1][0], y)

    def every(output, y):
        return F.mse_loss(output[0], y)

    expected = maml.hvp(model, last, (x, y[0]), vector)
    for prepare in (lambda x: x, lambda x: pack_sequence(x.unbind(1))):
        batches = [(prepare(x[:, :2]), y[0, :2]), (prepare(x[:, 2:]), y[0, 2:])]
        torch.testing.assert_close(maml.Hessian(model, last, batches) @ vector, expected)
    batches = [(x[:, :2], y[:, :2]), (x[:, 2:], y[:, 2:])]
    with pytest.raises(maml.UserError, match="batch_size="):
        maml.Hessian(model, every, batches)
    with pytest.raises(maml.UserError, match="batch_size="):
        maml.Hessian(model, maml.Objective(lambda m, b: last(m(b[0]), b[1])), [(a, b[0]) for a, b in batches])
    matrix = maml.Hessian(model, every, batches, batch_size=lambda batch: batch[0].shape[1])
    torch.testing.assert_close(matrix @ vector, maml.hvp(model, every, (x, y), vector))


def test_graphs_with_more_nodes_than_labels_need_a_batch_size():
    def graphs(nodes, count):
        return {"x": labelled(nodes)[0], "owner": torch.arange(nodes) % count, "y": labelled(count)[1]}

    def loss(model, batch):
        pooled = torch.zeros(len(batch["y"]), 3).double().index_add(0, batch["owner"], model(batch["x"]))
        return CE(pooled, batch["y"])

    with pytest.raises(maml.UserError, match="batch_size="):
        maml.Hessian(mlp(), maml.Objective(loss), [graphs(9, 2), graphs(7, 4)])


def test_a_batch_goes_to_the_device_unless_it_is_partly_there():
    meta, packed = torch.device("meta"), pack_sequence([torch.ones(2, 1)])
    moved, y = batches_module.own_copy((packed, torch.ones(1)), meta)
    assert (moved.data.is_meta, moved.batch_sizes.is_cpu, y.is_meta) == (True, True, True)
    assert batches_module.own_copy((y, torch.ones(1)), meta)[1].is_cpu


@pytest.mark.parametrize("kind", [maml.Hessian, maml.GaussNewton])
def test_memory_is_that_of_one_batch_unless_all_graphs_fit(kind):
    model, batch = mlp(), labelled(2000)

    def measure(count, budget):
        with LiveBytes() as live:
            matrix = kind(model, CE, [batch] * count, memory_budget=budget)
            matrix @ random_vector(model)
        return live.peak, matrix.keeps_graphs

    one, _ = measure(1, 0)
    peak, kept = measure(8, 2 * one)
    assert peak < 1.1 * one
    assert not kept
    peak, kept = measure(8, 10 * one)
    assert 3 * one < peak < 11 * one
    assert kept


@pytest.mark.parametrize(("budget", "passes"), [(None, 0), (0, 2)])
def test_graphs_serve_many_products(budget, passes):
    model, calls = mlp(), []
    model.register_forward_hook(lambda *_: calls.append(1))
    matrix = maml.Hessian(model, CE, parts(*labelled(6)), memory_budget=budget)
    matrix @ random_vector(model)
    calls.clear()
    matrix @ [random_vector(model) for _ in range(3)]
    assert len(calls) == passes


def test_no_random_stream_moves_and_none_matters():
    model, data, generator = mlp(), labelled(13), torch.Generator()

    def streams():
        return torch.get_rng_state().tolist(), random.getstate(), generator.get_state().tolist()

    def run(**options):
        before = streams()
        matrix = maml.Hessian(model, CE, loader(*data, shuffle=True, **options), memory_budget=0)
        found = matrix.trace(probes=2).estimate, matrix.top_eigenpairs(tolerance=0.1).values.item()
        assert streams() == before
        return found

    first = run()
    torch.manual_seed(1)
    assert run() == first
    run(generator=generator)


class Flipping(TensorDataset):
    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return (x.flip(0) if random.random() < 0.5 else x), y


def unrepeatable():
    data, count, own = labelled(23), itertools.count(1), torch.Generator()
    weighted = nn.CrossEntropyLoss(torch.tensor([1.0, 2.0, 9.0]).double())
    return {
        "dropout": (mlp(nn.Dropout(0.1)), CE, data),
        "RReLU": (mlp(nn.RReLU()), CE, data),
        "noise in the loss": (mlp(), lambda out, y: CE(out * torch.rand_like(out), y), data),
        "a generator of its own": (mlp(), lambda out, y: CE(out * torch.rand(3, generator=own), y), data),
        "Python or NumPy": (mlp(), lambda out, y: CE(out * random.random(), y), data),
        "state that changes": (mlp(), lambda out, y: CE(out * next(count), y), data),
        "shuffled batch norm": (mlp(nn.BatchNorm1d(4)), CE, loader(*data, shuffle=True)),
        "shuffled class weights": (mlp(), weighted, loader(*data, shuffle=True)),
        "drop_last": (mlp(), CE, loader(*data, shuffle=True, drop_last=True)),
        "augmentation": (mlp(), CE, DataLoader(Flipping(*data), batch_size=5)),
    }


@pytest.mark.parametrize("cause", unrepeatable())
def test_a_loss_that_does_not_repeat_is_refused(cause):
    arguments = unrepeatable()[cause]
    before = torch.get_rng_state(), random.getstate()
    with pytest.raises(maml.UserError, match=r"does not repeat.*model.eval.*list\(loader\)"):
        maml.Hessian(*arguments)
    assert torch.equal(torch.get_rng_state(), before[0])
    assert random.getstate() == before[1]


@pytest.mark.torchscript
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_dropout_is_found_in_a_scripted_model():
    with pytest.raises(maml.UserError, match="does not repeat"):
        maml.Hessian(torch.jit.script(mlp(nn.Dropout())), CE, labelled(9))


def test_dropout_is_found_where_it_hardly_moves_the_loss():
    model, (x, y) = mlp(nn.Dropout()).float(), labelled(9)
    with pytest.raises(maml.UserError, match="does not repeat"):
        maml.Hessian(model, lambda out, y: CE(out, y) + 1e9, (x.float(), y))


def test_shuffled_batch_norm_is_found_where_the_loss_does_not_move():
    model = mlp(nn.BatchNorm1d(4))
    for parameter in model[-1].parameters():
        nn.init.zeros_(parameter)
    with pytest.raises(maml.UserError, match="does not repeat"):
        maml.Hessian(model, CE, loader(*labelled(23), shuffle=True))


def test_what_only_looks_random_is_accepted():
    def seeded(output, y):
        torch.manual_seed(5)
        return CE(F.dropout(output), y)

    model, data = mlp(nn.BatchNorm1d(4)), labelled(5)
    matrix = maml.Hessian(model, seeded, data)
    assert_multiplies_like(matrix, model, dense_hessian(model, [data], seeded))
    matrix = maml.Hessian(model, CE, loader(*data, shuffle=True))
    assert_multiplies_like(matrix, model, dense_hessian(model, [data]))


def test_batches_that_cannot_serve_are_named(monkeypatch):
    class Spent:
        def __init__(self):
            self.batches = iter(parts(x, y))

        def __iter__(self):
            return self.batches

    monkeypatch.setattr(batches_module, "_HELD_BYTES", 10_000)
    x, y = labelled(6)
    for given, message in [
        ([], "no batches"),
        (Spent(), "6 samples, and then 0"),
        (itertools.repeat((x, y)), "read only once"),
        (TensorDataset(x, y), "DataLoader"),
        (x, "must be a pair"),
        ([(x, y), (x * torch.nan, y)], "nan on batch 1"),
    ]:
        with pytest.raises(maml.UserError, match=message):
            maml.Hessian(mlp(), CE, given)
