"""One recurrent layer with seeded operands, as a function that stock PyTorch and a policy can both run."""

from dataclasses import dataclass, field

import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence

from tests.support.conv_case import random_tensor

KINDS = {
    "lstm": (nn.LSTM, {}),
    "projected": (nn.LSTM, {"proj_size": 2}),
    "gru": (nn.GRU, {}),
    "tanh": (nn.RNN, {}),
    "relu": (nn.RNN, {"nonlinearity": "relu"}),
}
CELLS = {
    "lstm": (nn.LSTMCell, {}),
    "gru": (nn.GRUCell, {}),
    "tanh": (nn.RNNCell, {}),
    "relu": (nn.RNNCell, {"nonlinearity": "relu"}),
}
FEATURES, HIDDEN, LENGTHS = 3, 4, (2, 4, 1, 2)
DEEP = {"num_layers": 2, "bidirectional": True, "dropout": 0.4}


def seeded(module, dtype=torch.float64, device="cpu"):
    module.to(device, dtype)
    with torch.no_grad():
        for index, parameter in enumerate(module.parameters()):
            parameter.copy_(0.5 * random_tensor(parameter.shape, 10 + index))
    return module


def results(value):
    """The tensors in what a layer or cell returns."""
    if isinstance(value, PackedSequence):
        return [value.data]
    return [t for part in value for t in results(part)] if isinstance(value, tuple) else [value]


def score(tensors):
    return sum((t.sin() * random_tensor(t.shape, 50 + i).to(t)).sum() for i, t in enumerate(tensors))


def remarks(policy):
    return [note.remark for note in policy.report().notes]


@dataclass
class RnnCase:
    """`form` is "dense", "batch_first", "unbatched", "packed" or "cell"."""

    kind: str
    form: str = "dense"
    settings: dict = field(default_factory=dict)
    training: bool = False
    dtype: torch.dtype = torch.float64
    device: str = "cpu"

    def __post_init__(self):
        layer, extra = (CELLS if self.form == "cell" else KINDS)[self.kind]
        extra = extra | ({"batch_first": True} if self.form == "batch_first" else {})
        self.module = seeded(layer(FEATURES, HIDDEN, **extra, **self.settings), self.dtype, self.device)
        self.module.train(self.training)
        steps, batch = 4 if self.form == "packed" else 3, len(LENGTHS)
        lead = {"batch_first": (batch, steps), "unbatched": (steps,), "cell": (batch,)}
        size = (*lead.get(self.form, (steps, batch)), FEATURES)
        stack = (self.settings.get("num_layers", 1) * (2 if self.settings.get("bidirectional") else 1),)
        state = {"unbatched": stack, "cell": (batch,)}.get(self.form, (*stack, batch))
        widths = {"lstm": (HIDDEN, HIDDEN), "projected": (2, HIDDEN)}.get(self.kind, (HIDDEN,))
        sizes = [size, *((*state, width) for width in widths)]
        x, *self.state = (random_tensor(s, i, self.dtype, device=self.device) for i, s in enumerate(sizes))
        if self.form == "packed":
            self.packing = pack_padded_sequence(x, LENGTHS, enforce_sorted=False)
            x = self.packing.data
        self.inputs = [t.requires_grad_() for t in (x, *self.state, *self.module.parameters())]

    def __call__(self, x, *rest):
        state, weights = rest[: len(self.state)], rest[len(self.state) :]
        names = [name for name, _ in self.module.named_parameters()]
        x = self.packing._replace(data=x) if self.form == "packed" else x
        with torch.random.fork_rng(devices=[] if self.device == "cpu" else [0]):
            torch.default_generator.manual_seed(0)
            if self.device != "cpu":
                torch.cuda.manual_seed(0)
            arguments = (x, state if len(state) > 1 else state[0])
            swapped = dict(zip(names, weights, strict=True))
            return results(torch.func.functional_call(self.module, swapped, arguments))

    def loss(self, *inputs):
        return score(self(*inputs))


class Reader(nn.Module):
    """A recurrent layer under a linear head, which starts from the default zero state."""

    def __init__(self, kind, **settings):
        super().__init__()
        layer, extra = KINDS[kind]
        self.rnn = layer(FEATURES, HIDDEN, batch_first=True, **extra, **settings)
        self.head = nn.Linear(extra.get("proj_size", HIDDEN) * (2 if self.rnn.bidirectional else 1), 2)

    def forward(self, x):
        self.rnn.flatten_parameters()
        return self.head(self.rnn(x)[0][:, -1])


def reading_tasks(dtype=torch.float64, device="cpu"):
    """Support and query sets of three tasks for a `Reader`."""
    sizes = [((3, n, 4, FEATURES), (3, n, 2)) for n in (4, 3)]
    return [tuple(random_tensor(s, sum(s), dtype, device=device) for s in pair) for pair in sizes]
