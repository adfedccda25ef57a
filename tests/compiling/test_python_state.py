"""Python state of every ordinary kind is replayed, and followed when it changes."""

import argparse
import builtins
import collections
import contextvars
import copy
import dataclasses
import enum
import functools
import importlib
import inspect
import logging
import operator
import os
import random
import sys
import threading
import types
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import maml
from tests.support.replays import assert_like_eager, recordings, replays

pytestmark = pytest.mark.filterwarnings("error::maml.PolicyWarning")

NAME = "rate"


class Plain:
    rate = 1.0

    def __call__(self):
        return self.rate


@dataclasses.dataclass
class Data:
    rate: float = 1.0


@dataclasses.dataclass(slots=True)
class Slotted:
    rate: float = 1.0


class Renaming(Data):
    def __getattribute__(self, name):
        return (
            super().__getattribute__("__dict__")[NAME] if name == "alias" else super().__getattribute__(name)
        )


def config(text="${base}"):
    omegaconf = pytest.importorskip("omegaconf")
    return omegaconf.OmegaConf.create({"base": 1.0, "inner": {"rate": text, "list": [1.0]}})


def resolved():
    state = Plain()
    pytest.importorskip("omegaconf").OmegaConf.register_new_resolver("rate", lambda: state.rate, replace=True)
    return config("${rate:}"), state


def in_closure():
    rate = 1.0

    def assign(value):
        nonlocal rate
        rate = value

    return (lambda: rate), assign


def cached():
    return functools.cache(Data)


def with_rate(thing):
    thing.rate = 1.0
    return thing


def assign(owner, value):
    owner.rate = value


def put(key):
    return lambda owner, value: operator.setitem(owner, key, value)


def read(owner):
    return owner.rate


def matched(owner):
    match owner:
        case Data(rate):
            return rate


def own_module():
    return with_rate(sys.modules["maml_test_settings"])


def imported(owner):
    from os import environ

    return float(environ.get("MAML_TEST_RATE", 1))


def set_variable(owner, value):
    os.environ["MAML_TEST_RATE"] = str(value)


# How to make the state, how the call reads a number from it, and how that number is changed.
STATES = {
    "an attribute over the class's": (Plain, read, assign),
    "a class attribute": (lambda: type("Own", (Plain,), {})(), read, lambda o, v: assign(type(o), v)),
    "a special method": (
        lambda: type("Own", (Plain,), {})(),
        operator.call,
        lambda o, v: setattr(type(o), "__call__", lambda self: v),
    ),
    "the class": (Plain, read, lambda o, v: setattr(o, "__class__", type("Own", (Plain,), {"rate": v}))),
    "a new __dict__": (Data, read, lambda o, v: setattr(o, "__dict__", {"rate": v})),
    "a dataclass": (Data, read, assign),
    "slots": (Slotted, read, assign),
    "asdict": (Slotted, lambda o: dataclasses.asdict(o)["rate"], assign),
    "replace": (Data, lambda o: dataclasses.replace(o).rate, assign),
    "a copy": (Data, lambda o: next(iter(vars(copy.copy(o)).values())), assign),
    "a pattern": (Data, matched, assign),
    "a template": (Data, lambda o: float("{0.rate}".format(o)), assign),  # noqa: UP030, UP032
    "attrgetter": (Data, lambda o: operator.attrgetter(NAME)(o), assign),
    "getattr by a variable": (Data, lambda o: getattr(o, NAME), assign),
    "getattr by an expression": (Slotted, lambda o: getattr(o, NAME.lower()), assign),
    "getattr of an expression": (
        lambda: [Data()],
        lambda o: getattr(o[0], f"{NAME:s}"),
        lambda o, v: assign(o[0], v),
    ),
    "getattr as a value": (Data, lambda o: functools.reduce(getattr, [NAME], o), assign),
    "getattr with a default": (types.SimpleNamespace, lambda o: getattr(o, "rate", 1.0), assign),
    "vars": (lambda: argparse.Namespace(rate=1.0), lambda o: vars(o)[NAME], assign),
    "a module's new attribute": (nn.Identity, lambda o: o.rate if hasattr(o, "rate") else 1.0, assign),
    "a module by its name": (own_module, lambda o: sys.modules["maml_test_settings"].rate, assign),
    "import_module": (own_module, lambda o: importlib.import_module("maml_test_settings").rate, assign),
    "getmembers": (Data, lambda o: dict(inspect.getmembers(o))[NAME], assign),
    "a Python module": (lambda: with_rate(types.ModuleType("settings")), read, assign),
    "a function's attribute": (lambda: with_rate(lambda: None), read, assign),
    "a tensor's attribute": (lambda: with_rate(torch.ones(1)), read, assign),
    "an enum's attribute": (lambda: with_rate(enum.Enum("Kind", "one").one), read, assign),
    "a thread's own": (lambda: with_rate(threading.local()), read, assign),
    "a default": (
        lambda: lambda rate=1.0: rate,
        operator.call,
        lambda o, v: setattr(o, "__defaults__", (v,)),
    ),
    "a closure": (in_closure, lambda o: o[0](), lambda o, v: o[1](v)),
    "a partial": (
        lambda: functools.partial(Data, rate=1.0),
        lambda o: o().rate,
        lambda o, v: o.keywords.update(rate=v),
    ),
    "a cached result": (cached, lambda o: o().rate, lambda o, v: assign(o(), v)),
    "a weak reference": (
        lambda: [weakref.ref(d := Data()), d],
        lambda o: o[0]().rate,
        lambda o, v: assign(o[1], v),
    ),
    "a context variable": (
        lambda: contextvars.ContextVar("rate"),
        lambda o: o.get(1.0),
        lambda o, v: o.set(v),
    ),
    "UserDict": (lambda: collections.UserDict(rate=1.0), lambda o: o[NAME], put(NAME)),
    "ChainMap": (lambda: collections.ChainMap({}, {"rate": 1.0}), lambda o: o[NAME], put(NAME)),
    "super's __getattribute__": (Renaming, lambda o: o.alias, assign),
    "object's __getattribute__": (Data, lambda o: object.__getattribute__(o, NAME), assign),
    "a default factory": (
        lambda: collections.defaultdict(Data),
        lambda o: o.default_factory().rate,
        lambda o, v: setattr(o, "default_factory", functools.partial(Data, v)),
    ),
    "a deque": (lambda: collections.deque([1.0], 1), lambda o: o[0], lambda o, v: o.append(v)),
    "a set": (lambda: {1.0}, max, lambda o, v: (o.clear(), o.add(v))),
    "a long list": (lambda: [1.0] * 3000, lambda o: o[2500], put(2500)),
    "a NumPy array": (lambda: np.ones(3), lambda o: np.sqrt(o * o).max(), lambda o, v: o.fill(v)),
    "from_numpy": (lambda: np.ones(1), lambda o: torch.from_numpy(o)[0], put(0)),
    "the environment": (dict, lambda o: float(os.getenv("MAML_TEST_RATE", "1")), set_variable),
    "a local import": (dict, imported, set_variable),
    "a logger's level": (
        lambda: logging.getLogger("maml test"),
        lambda o: o.debug("not shown") or o.getEffectiveLevel(),
        lambda o, v: o.setLevel(20 + int(v)),
    ),
    "OmegaConf": (lambda: config(1.0), lambda o: o.inner.rate, lambda o, v: assign(o.inner, v)),
    "OmegaConf's list": (config, lambda o: o["inner"].list[0], lambda o, v: put(0)(o.inner.list, v)),
    "an interpolation": (config, lambda o: o.inner.rate, put("base")),
    "a resolver": (resolved, lambda o: o[0].inner.rate, lambda o, v: assign(o[1], v)),
    "oc.env": (
        lambda: config("${oc.decode:${oc.env:MAML_TEST_RATE,'1'}}"),
        lambda o: o.inner.rate,
        set_variable,
    ),
}


@pytest.fixture(autouse=True)
def variable(monkeypatch):
    monkeypatch.setenv("MAML_TEST_RATE", "1")
    monkeypatch.setitem(sys.modules, "maml_test_settings", types.ModuleType("maml_test_settings"))


@pytest.mark.parametrize("as_argument", [False, True])
@pytest.mark.parametrize("kind", STATES)
def test_a_change_takes_effect_and_replays_go_on(kind, as_argument):
    make, get, change = STATES[kind]
    state, x = make(), torch.ones((), dtype=torch.float64)
    function = (lambda x, given: x * get(given)) if as_argument else (lambda x, given: x * get(state))
    step, given = maml.compile(function), state if as_argument else None
    for value in (2.0, 3.0):
        with maml.Policy("stock") as policy:
            for _ in range(4):
                step(x, given)
            assert replays(policy)
            change(state, value)
            assert step(x, given) == function(x, given) != 1


@pytest.mark.filterwarnings("ignore:.*keeps changing")
@pytest.mark.parametrize("seed", range(8))
def test_random_changes_to_random_state_between_calls(seed):
    # A logger outlasts the run. Looking up any module, beside reading any attribute, reaches pytest's files.
    apart = {"a logger's level", "a module by its name", "import_module"}

    def scenario(wrap):
        draw = random.Random(seed)
        os.environ["MAML_TEST_RATE"] = "1"
        kinds = [STATES[kind] for kind in draw.sample(sorted(STATES.keys() - apart), 5)]
        model = nn.Sequential(nn.Linear(2, 3), nn.Dropout(), nn.Tanh(), nn.Linear(3, 1)).double()
        holder = draw.choice([model, model[1], types.SimpleNamespace(), Plain()])
        holder.parts = [(make(), get) for make, get, _ in kinds]

        @wrap
        def step(x):
            model.zero_grad()
            for state, get in holder.parts:
                x = (x * get(state)).sin()
            (loss := model(x).sum()).backward()
            return loss

        def call(index):
            if index % 5 == 4:
                place = draw.randrange(len(kinds))
                kinds[place][2](holder.parts[place][0], draw.uniform(1, 2))
                model.train(draw.random() < 0.8)
            return step(torch.randn(2, dtype=torch.float64))

        return model, call

    assert replays(assert_like_eager(scenario, calls=25)) >= 8


def test_what_the_call_does_not_read_is_free_to_change_and_may_be_anything(tmp_path):
    class Trainer(nn.Module):
        def __init__(self, file):
            super().__init__()
            self.step, self.losses, self.stream, self.verbose = 0, [], file, False
            self.batches, self.config = iter(range(9)), Data(2.0)

        def forward(self, x):
            if self.verbose:
                print(x, file=self.stream)
            return x * getattr(self.config, NAME.lower()) * getattr(self, "scale", 1)

    with open(tmp_path / "log", "w") as file, maml.Policy() as policy:
        step = maml.compile(trainer := Trainer(file))
        for trainer.step in range(5):
            trainer.losses.append(step(torch.tensor(next(trainer.batches))))
    assert (trainer.losses, recordings(policy), replays(policy)) == ([0, 2, 4, 6, 8], 1, 3)


def test_an_attribute_does_not_count_for_having_the_name_of_anothers():
    state = types.SimpleNamespace(weight=nn.Parameter(torch.ones(1)), data=iter([]), log=sys.stderr)
    state.optimizer = torch.optim.SGD([state.weight], 0.0)

    @maml.compile
    def step(x):
        state.optimizer.zero_grad()
        x = x.log() * state.weight
        x.backward()
        state.optimizer.step()
        return x.data

    with maml.Policy() as policy:
        assert [step(torch.ones(1)) for state.step in range(6)] == [0] * 6
    assert replays(policy) >= 2


@pytest.mark.parametrize("home", [nn.Module, torch.Tensor, builtins])
def test_a_value_that_is_kept_on_a_librarys_class_or_module(home, monkeypatch):
    reads = {nn.Module: lambda x: x * layer.own_rate, torch.Tensor: lambda x: x * x.own_rate}
    step, layer = maml.compile(reads.get(home, lambda x: x * own_rate)), nn.Identity()  # noqa: F821
    for rate in (1, 2):
        monkeypatch.setattr(home, "own_rate", rate, raising=False)
        assert [step(torch.ones(())) for _ in range(3)] == [rate] * 3


def test_a_setting_of_pytorchs_that_the_function_reads(monkeypatch):
    step = maml.compile(lambda x: x * (2 if torch.backends.cudnn.benchmark else 1))
    for value in (False, True):
        monkeypatch.setattr(torch.backends.cudnn, "benchmark", value)
        assert [step(torch.ones(())) for _ in range(3)] == [1 + value] * 3


@pytest.mark.parametrize("where", ["tensor", "global", "function"])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_the_state_behind_a_hook_or_a_custom_backward(where, device):
    state, model = Data(), nn.Linear(1, 1).to(device)

    class Scaled(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, g: g * (state.rate if where == "function" else 1))

    def gradient(x):
        return torch.autograd.grad(Scaled.apply(model(x)), model.bias)[0]

    step, x = maml.compile(gradient, backend="graph"), torch.ones(1, device=device)
    assert [step(x) for _ in range(3)] == [1] * 3
    other = state if where == "function" else Data()
    with {
        "tensor": lambda: model.bias.register_hook(lambda g: g * other.rate),
        "global": lambda: nn.modules.module.register_module_forward_hook(
            lambda *given: given[2] * other.rate
        ),
        "function": threading.Lock,
    }[where]():
        for other.rate in (2, 3):
            assert [step(x) for _ in range(3)] == [other.rate] * 3


@pytest.mark.parametrize(
    ("family", "lora"), [("bert", True), ("vit", False), ("llama", False), ("gpt2", True), ("t5", False)]
)
def test_a_hugging_face_model_is_replayed_and_follows_its_config(family, lora):
    from tests.support.hugging_face import batch_for, tiny

    def scenario(wrap):
        model = tiny(family, "eager", lora)

        @wrap
        def step(batch):
            model.zero_grad()
            output = model(**{key: value for key, value in batch.items() if key != "labels"} | extra(batch))
            F.softplus(output.logits).sum().backward()
            return output.logits.detach(), len(output)

        def extra(batch):
            return {"decoder_input_ids": batch["input_ids"]} if family == "t5" else {}

        def call(index):
            model.config.output_hidden_states = index >= 4
            return step(batch_for(family))

        return model, call

    assert replays(assert_like_eager(scenario, calls=8)) >= 2
