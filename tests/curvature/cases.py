"""Small float64 problems, and their dense matrices from finite differences of stock PyTorch."""

import copy
from functools import cache
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.parametrizations import weight_norm

import maml


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.head = nn.LSTM(2, 2, batch_first=True), nn.Linear(2, 3)

    def forward(self, x):
        return self.head(self.rnn(x)[0][:, -1])


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention, self.head = nn.MultiheadAttention(4, 2, batch_first=True), nn.Linear(4, 3)

    def forward(self, x):
        return self.head(self.attention(x, x, x, need_weights=False)[0].mean(1))


def convolutional():
    return nn.Sequential(nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.Tanh(), nn.Flatten(), nn.Linear(8, 3))


def weight_normed():
    return nn.Sequential(
        weight_norm(nn.Conv1d(2, 2, 2)), nn.Tanh(), nn.Flatten(), weight_norm(nn.Linear(4, 3))
    )


def mlp(*middle):
    return nn.Sequential(nn.Linear(3, 4), *middle, nn.Tanh(), nn.Linear(4, 3)).double()


MODELS = {
    "convolutional": (convolutional, (1, 4, 4)),
    "recurrent": (Recurrent, (3, 2)),
    "attention": (Attending, (3, 4)),
    "weight norm": (weight_normed, (2, 3)),
}


def labelled(count, shape=(3,)):
    return torch.randn(count, *shape).double(), torch.randint(3, (count,))


def flat(vector):
    return torch.cat([entry.flatten() for entry in vector.values()])


def random_vector(model, names=None):
    chosen = {n: p for n, p in model.named_parameters() if p.requires_grad and (not names or n in names)}
    return {name: torch.randn_like(p) for name, p in chosen.items()}


def jacobian(function, model, step=1e-6):
    """Of `function(model)` in the trainable parameters."""
    model, columns = copy.deepcopy(model), []
    for entries in (p.data.view(-1) for p in model.parameters() if p.requires_grad):
        for place, value in enumerate(entries.tolist()):
            sides = []
            for shift in (step, -step, 0):
                entries[place] = value + shift
                sides += [function(model).detach().flatten()] if shift else []
            columns.append((sides[0] - sides[1]) / (2 * step))
    return torch.stack(columns, dim=1)


def dense_hessian(model, batches, loss_fn=F.cross_entropy):
    def gradient(model):
        loss = sum(len(y) * loss_fn(model(x), y) for x, y in batches) / sum(len(y) for _, y in batches)
        trainable = [p for p in model.parameters() if p.requires_grad]
        return torch.cat([g.flatten() for g in torch.autograd.grad(loss, trainable, materialize_grads=True)])

    return jacobian(gradient, model)


def dense_gauss_newton(model, batches):
    """For cross-entropy, whose Hessian in one sample's logits is diag(p) - ppᵀ."""

    def logits(model):
        return torch.cat([model(x) for x, _ in batches])

    chances = logits(copy.deepcopy(model)).detach().softmax(1)
    middle = torch.block_diag(*(p.diag() - p.outer(p) for p in chances)) / len(chances)
    j = jacobian(logits, model)
    return j.T @ middle @ j


@cache
def case(name, kind):
    torch.manual_seed(0)
    build, shape = MODELS[name]
    model, batches = build().double(), [labelled(5, shape), labelled(2, shape)]
    dense = (dense_hessian if kind is maml.Hessian else dense_gauss_newton)(model, batches)
    matrix = kind(model, F.cross_entropy, batches)
    return SimpleNamespace(model=model, batches=batches, dense=dense, matrix=matrix)


def with_spectrum(values, dtype=torch.float64, rotate=True):
    """A Hessian with these eigenvalues, and its dense form if `rotate`."""
    values = torch.as_tensor(values, dtype=dtype)
    model = nn.ParameterDict({"w": torch.zeros_like(values)})
    if not rotate:
        return maml.Hessian(model, maml.Objective(lambda m, _: (values * m["w"] ** 2).sum() / 2), None), None
    q = torch.linalg.qr(torch.randn(len(values), len(values), dtype=dtype)).Q
    dense = q * values @ q.T
    return maml.Hessian(model, maml.Objective(lambda m, _: m["w"] @ dense @ m["w"] / 2), None), dense


def assert_multiplies_like(matrix, model, dense):
    vector = random_vector(model, matrix.parameter_names)
    torch.testing.assert_close(flat(matrix @ vector), dense @ flat(vector), rtol=0, atol=1e-7)
