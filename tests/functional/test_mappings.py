"""Any mapping of tensors goes where a dict does, and a record of results is opened with all that it holds."""

from collections import OrderedDict, UserDict
from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType, SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import maml
from maml.data import Episodes
from maml.trees import map_tensors, signature, split_tensors
from tests.support.meta_oracle import batching
from tests.support.replays import assert_like_eager, replays


class Frozen(Mapping):
    def __init__(self, entries):
        self._entries = entries

    def __getitem__(self, key):
        return self._entries[key]

    def __iter__(self):
        return iter(self._entries)

    def __len__(self):
        return len(self._entries)


class Subclass(dict):
    pass


class Encoding(UserDict):
    """As a tokenizer's result does, it keeps private notes on its examples."""

    def __init__(self, entries, scale=1):
        super().__init__(entries)
        self._notes = [SimpleNamespace(scale=scale)]

    def scale(self):
        return self._notes[0].scale


class Cache:
    def __init__(self, keys):
        self.keys, self.device = keys, keys.device


@dataclass
class Record(OrderedDict):
    def __init__(self, **entries):
        super().__init__(entries)
        vars(self).update(entries)


KINDS = [UserDict, Frozen, Subclass, MappingProxyType, Encoding]


@pytest.mark.parametrize("kind", KINDS)
def test_a_mapping_keeps_its_class_and_the_original_its_tensors(kind):
    one = torch.tensor([1])
    tree = kind({"a": one, "b": kind({"c": one, "d": "text"})})
    tensors, rebuild = split_tensors(tree)
    for made in (
        rebuild([2 * t for t in tensors]),
        map_tensors(lambda t: 2 * t, tree),
        map_tensors(torch.add, tree, tree),
    ):
        assert type(made) is type(made["b"]) is kind
        assert (made["a"], made["b"]["c"], made["b"]["d"]) == (2, 2, "text")
    assert tree["a"] is tree["b"]["c"] is one
    assert signature(kind({"a": one})) == signature(kind({"a": -one})) != signature(kind({"b": one}))
    assert len(Episodes(kind({"a": torch.ones(5)}), None)[:2]) == 2


def test_other_objects_are_opened_only_within_a_record():
    cache, settings = Cache(torch.tensor(1)), UserDict(depth=2)
    made = map_tensors(
        torch.neg, (cache, settings, UserDict(cache=cache, x=cache.keys), Record(cache=[cache]))
    )
    assert made[0] is made[2]["cache"] is cache
    assert made[1] is settings
    assert made[3].cache is made[3]["cache"]
    assert (made[3].cache[0].keys, cache.keys) == (-1, 1)


def test_a_cycle_ends_the_walk():
    cache = Cache(torch.tensor(1))
    cache.itself = cache
    assert split_tensors(Record(cache=cache))[0] == [1]


def test_a_mappings_own_tensors_and_settings_count():
    first, second = (UserDict(x=torch.ones(1)) for _ in range(2))
    first.weight, second.weight = torch.tensor([1]), torch.tensor([2])
    assert map_tensors(lambda *parts: torch.cat(parts), first, second).weight.tolist() == [1, 2]
    first.mode, second.mode = "sum", "mean"
    assert signature(first) != signature(second)


scaled = maml.Objective(lambda model, batch: batch.scale() * model(batch["x"]).square().mean())


def test_no_task_sees_the_notes_of_another():
    model, batches = nn.Linear(2, 1), [Encoding({"x": torch.randn(3, 2)}, scale) for scale in (1, 5)]
    with maml.Policy(), pytest.warns(maml.PolicyWarning, match="one at a time"):
        losses = maml.meta_evaluate(model, scaled, batches, batches, steps=0).losses
    torch.testing.assert_close(losses, torch.stack([scaled.fn(model, batch) for batch in batches]))


@pytest.mark.parametrize("kind", KINDS)
def test_tasks_in_a_mapping_are_batched(kind):
    model, x, y = nn.Linear(2, 1).double(), *(torch.randn(3, 4, size).double() for size in (2, 1))
    expected = maml.meta_backward(model, F.mse_loss, (x, y), (x, y), tasks_per_batch=1).losses
    for sets in ((kind({"input": x}), y), [(kind({"input": a}), b) for a, b in zip(x, y, strict=True)]):
        with maml.Policy() as policy:
            torch.testing.assert_close(maml.meta_backward(model, F.mse_loss, sets, sets).losses, expected)
        assert batching(policy) == ["3 per kernel call"]


@pytest.mark.parametrize("kind", KINDS)
def test_a_compiled_function_takes_and_returns_a_mapping(kind):
    def scenario(wrap):
        step = wrap(lambda batch: Subclass(y=batch["x"].sin()))
        return nn.Module(), lambda index: step(kind({"x": torch.randn(2)}))

    assert replays(assert_like_eager(scenario, calls=4)) == 2


def test_a_function_that_reads_notes_is_not_replayed():
    def scenario(wrap):
        step = wrap(lambda batch: batch["x"] * batch.scale())
        return nn.Module(), lambda index: step(Encoding({"x": torch.randn(2)}, index // 3))

    assert_like_eager(scenario, warns="reads more of a mapping than its tensors, with scale")
