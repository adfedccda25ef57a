"""Parts of a user's, which a config names by `_target_`."""

import json

import torch
import torch.nn.functional as F
from torch import nn

import maml
from maml.data import Episodes, tasks_from_dataset


class Lines:
    def __init__(self, shots, slope=1.0):
        self.shots, self.slope = shots, slope

    def sample(self, tasks, generator):
        x = torch.randn(tasks, self.shots + 3, 2, generator=generator)
        y = x @ (self.slope * torch.randn(tasks, 2, 1, generator=generator))
        return Episodes(*((x[:, rows], y[:, rows]) for rows in (slice(self.shots), slice(self.shots, None))))


class Flat(Lines):
    def sample(self, tasks, generator):
        return super().sample(tasks, generator)[:1]


def blobs(ways, shots, queries):
    labels = torch.arange(120) % 15
    inputs = torch.randn(15, 4)[labels] + 0.1 * torch.randn(120, 4)
    return tasks_from_dataset((inputs, labels), ways=ways, shots=shots, queries=queries)


def texts():
    return [{"ids": torch.tensor([n % 12, n % 5]), "mask": [1.0, n % 2], "label": n % 12} for n in range(96)]


def signals(peak=1.35):
    return peak * (torch.arange(64) / 5 + torch.arange(50)[:, None, None]).sin()


def pictures():
    return torch.rand(30, 3, 8, 8, generator=torch.Generator())


def readings():
    return [(torch.tensor([n / 50, 1.0]), n / 50 * (n % 10) + 0.25, f"site {n % 10}") for n in range(100)]


class TextModel(nn.Module):
    def __init__(self, as_dict=False):
        super().__init__()
        self.words, self.head, self.as_dict = nn.Embedding(12, 4), nn.Linear(4, 5), as_dict

    def forward(self, *, mask, ids):
        logits = self.head((self.words(ids) * mask[..., None]).sum(1))
        return {"logits": logits} if self.as_dict else logits


def loss_of_logits(output, labels):
    return F.cross_entropy(output["logits"], labels)


def largest_error(outputs, targets, power=1):
    return ((outputs - targets).abs().max() ** power).item()


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate = nn.Parameter(torch.rand(()))

    def init(self, params):
        return ()

    def update(self, grads, state, params):
        return {name: self.gate * grad for name, grad in grads.items()}, state


class Tempered(maml.MetaLearner):
    """It has a parameter beside `learnt`, and a rule of its own."""

    def __init__(self, model, recipe, start=1.0):
        super().__init__(model, recipe, optimizer=Gated())
        self.temperature = nn.Parameter(torch.tensor(start))

    def backward(self, loss_fn, support, query, *, query_loss_fn, **options):
        def tempered(outputs, targets):
            return query_loss_fn(outputs / self.temperature, targets)

        return super().backward(loss_fn, support, query, query_loss_fn=tempered, **options)


class Tracker:
    def __init__(self, path, failing=None):
        self.path, self.failing = path, failing

    def write(self, event, *values):
        if event == self.failing:
            raise ConnectionError("the tracker is down")
        with open(self.path, "a") as file:
            print(json.dumps([event, *values]), file=file)

    def on_start(self, folder, config, step):
        self.write("start", str(folder), config.pop("seed"), step)

    def on_log(self, step, metrics):
        self.write("log", step, metrics)

    def on_pictures(self, step, pictures):
        self.write("pictures", step, list(pictures))

    def on_end(self, result):
        self.write("end", result)
