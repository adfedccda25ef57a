"""What `forward` stores outside buffers acts as on a copy of the model, and no trial leaves a trace."""

from collections import namedtuple
from copy import deepcopy
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn.functional import mse_loss
from torch.nn.utils import parametrize
from torch.utils.checkpoint import checkpoint

import maml

pytestmark = pytest.mark.filterwarnings("ignore::maml.PolicyWarning")
STEPS, RATE = 3, 0.1


class Stateful(nn.Module):
    def __init__(self, middle):
        super().__init__()
        self.body, self.head, self.middle = nn.Linear(3, 3), nn.Linear(3, 1), middle
        self.count, self.warm, self.seen, self.last = 0, False, [], None
        self.scale, self.table = torch.ones(()), torch.ones(5000)
        self.notes = SimpleNamespace(inner={"count": 0}, pair=(torch.ones(()), 1))

    def forward(self, x):
        return self.head(self.middle(self, self.body(x).tanh()))

    def summary(self):
        tensors = self.scale, self.table.sum(), self.notes.pair[0]
        plain = self.count, self.warm, len(self.seen), self.last is None, self.notes.inner["count"]
        return *plain, *map(float, tensors), list(vars(self)), list(self.state_dict())


def counter(m, h):
    m.count += 1
    return h / m.count


def flag(m, h):
    h, m.warm = h * (2 if m.warm else 1), True
    return h


def history(m, h):
    m.seen.append(h.detach().mean())
    return h + sum(m.seen)


def new_list(m, h):
    vars(m).setdefault("late", []).append(1)
    return h / len(m.late)


def in_place(m, h):
    m.scale.data.mul_(0.9)
    m.notes.pair[0].add_(1)
    return h * (m.scale * m.notes.pair[0].clone()).clone()


def large_in_place(m, h):
    m.table[:3] += h.detach().mean(0)
    return h * m.table[:3].clone()


def nested(m, h):
    m.notes.inner["count"] += 1
    return h / m.notes.inner["count"]


def with_graph(m, h):
    m.last = h if m.last is None else h + m.last / 2
    return m.last


def late_buffer(m, h):
    if not m.warm:
        m.warm = True
        m.register_buffer("calls", torch.zeros(()))
    return h / m.calls.add_(1).clone()


KINDS = [counter, flag, history, new_list, in_place, large_in_place, nested, with_graph, late_buffer]


def tasks():
    return [tuple(torch.randn(3, 4, size, dtype=torch.float64) for size in (3, 1)) for _ in range(2)]


def plain_loop(model, support, query, adapting=""):
    """The loss and the gradient, with a copy of the model for each task."""
    own, losses = dict(model.named_parameters()), []
    for x, y, query_x, query_y in zip(*support, *query, strict=True):
        twin, weights = deepcopy(model), {name: p for name, p in own.items() if name.startswith(adapting)}
        for _ in range(STEPS):
            loss = mse_loss(torch.func.functional_call(twin, own | weights, x), y)
            slopes = torch.autograd.grad(loss, list(weights.values()), create_graph=True)
            weights = {name: w - RATE * g for (name, w), g in zip(weights.items(), slopes, strict=True)}
        losses.append(mse_loss(torch.func.functional_call(twin, own | weights, query_x), query_y))
    loss = torch.stack(losses).mean()
    return loss.detach(), list(torch.autograd.grad(loss, list(own.values())))


@pytest.mark.parametrize("way", ["batched", "alone", "recomputed", "adapt", "anil"])
@pytest.mark.parametrize("middle", KINDS)
def test_state_acts_as_on_a_copy_of_the_model(middle, way):
    model, sets = Stateful(middle).double(), tasks()
    before, expected = model.summary(), plain_loop(model, *sets, "head" * (way == "anil"))
    if way == "adapt":
        loss = sum(
            mse_loss(maml.adapt(model, mse_loss, (x, y), steps=STEPS, lr=RATE)(query_x), query_y) / 3
            for x, y, query_x, query_y in zip(*sets[0], *sets[1], strict=True)
        )
        loss.backward()
    elif way == "anil":
        loss = (
            maml.MetaLearner(model, "anil", inner_steps=STEPS, inner_lr=RATE).backward(mse_loss, *sets).loss
        )
    else:
        limits = {"alone": {"tasks_per_batch": 1}, "recomputed": {"memory_budget": 1}}.get(way, {})
        loss = maml.meta_backward(model, mse_loss, *sets, steps=STEPS, lr=RATE, **limits).loss
    torch.testing.assert_close((loss.detach(), [p.grad for p in model.parameters()]), expected)
    assert model.summary() == before


@pytest.mark.parametrize("middle", [counter, history, with_graph])
def test_tasks_with_state_are_still_batched(middle):
    with maml.Policy() as policy:
        maml.meta_backward(Stateful(middle).double(), mse_loss, *tasks(), steps=STEPS)
    assert "3 per kernel call" in str(policy.report())


def test_an_activation_that_is_only_stored_allows_recomputing():
    def store(m, h):
        m.last = h
        return h

    with maml.Policy() as policy:
        maml.meta_backward(Stateful(store).double(), mse_loss, *tasks(), steps=STEPS, memory_budget=1)
    assert "recomputed 3 of 3" in str(policy.report())


def test_a_checkpoint_recomputes_with_the_list_that_it_saw():
    def block(m, h):
        return (h / len(m.seen)).sin()

    model, sets = Stateful(lambda m, h: m.seen.append(1) or block(m, h)).double(), tasks()
    expected = plain_loop(model, *sets)
    model.middle = lambda m, h: m.seen.append(1) or checkpoint(block, m, h, use_reentrant=False)
    loss = maml.meta_backward(model, mse_loss, *sets, steps=STEPS, lr=RATE).loss
    torch.testing.assert_close((loss, [p.grad for p in model.parameters()]), expected)
    assert not model.seen


def test_an_adapted_model_has_its_state_and_follows_what_the_user_assigns():
    model, x = Stateful(counter), torch.randn(4, 3)
    fast = maml.adapt(model, mse_loss, (x, x[:, :1]), steps=2)
    assert (fast.to_module().count, model.count) == (2, 0)
    model.count = 10
    fast(x)
    assert (fast.to_module().count, model.count) == (11, 10)


@pytest.mark.parametrize("change", ["attribute", "new list", "item", "hook"])
def test_what_the_user_changes_between_passes_is_kept_and_what_a_pass_stores_is_not(change):
    model, x = nn.Linear(1, 1), torch.ones(1, 1)
    model.factor, model.terms, model.is_storing = 1, [1], False

    def scale(m, args, y):
        if m.is_storing:
            m.terms.append(0)
        return y * m.factor * sum(m.terms)

    model.register_forward_hook(scale)
    fast = maml.adapt(model, mse_loss, (x, x), steps=2)
    before = fast(x)
    {
        "attribute": lambda: setattr(model, "factor", 2),
        "new list": lambda: setattr(model, "terms", [2]),
        "item": lambda: model.terms.__setitem__(0, 2),
        "hook": lambda: model.register_forward_hook(lambda m, args, y: 2 * y),
    }[change]()
    torch.testing.assert_close([fast(x), fast(x)], [2 * before] * 2)
    model.is_storing = True
    torch.testing.assert_close(fast(x), 2 * before)
    assert len(model.terms) == 1


def test_a_list_that_the_model_keeps_can_be_its_output():
    model = nn.Linear(1, 1)
    model.outputs = []
    model.register_forward_hook(lambda m, args, y: m.outputs.append(y) or m.outputs)
    x = torch.ones(1, 1)
    assert len(maml.adapt(model, lambda ys, y: mse_loss(ys[-1], y), (x, x))(x)) == 2
    assert not model.outputs


def test_a_failed_attempt_leaves_no_class_child_or_hook():
    def temporary(m, h):
        hook = m.head.register_forward_hook(lambda layer, args, y: 2 * y)
        parametrize.register_parametrization(m.head, "weight", nn.Tanh())
        h = h * m.head(h) * (1 + 0 * h.sum().item())  # vmap stops here.
        parametrize.remove_parametrizations(m.head, "weight", leave_parametrized=False)
        hook.remove()
        return h

    model, sets = Stateful(temporary).double(), tasks()
    model.head.requires_grad_(False)
    twin, before = deepcopy(model), model.summary()
    loss = maml.meta_backward(model, mse_loss, *sets, steps=0).loss
    assert type(model.head) is nn.Linear
    assert model.summary() == before
    torch.testing.assert_close(loss, mse_loss(twin(sets[1][0]), sets[1][1]))
    torch.testing.assert_close(model(sets[0][0]), twin(sets[0][0]))


class Cache:
    def __init__(self):
        self.keys, self.length = [], torch.zeros(())


class Cached(nn.Linear):
    def forward(self, x, cache):
        cache.keys.append(super().forward(x).tanh())
        return sum(cache.keys) / cache.length.add_(1).item()


def chunks():
    torch.manual_seed(0)
    cache = Cache()
    return Cached(2, 2).double(), cache, [((x, cache), x.sin()) for x in torch.randn(4, 5, 2).double()]


@pytest.mark.parametrize("limits", [{}, {"tasks_per_batch": 1}, {"memory_budget": 1}])
def test_a_cache_in_the_batch_gets_each_real_pass_once(limits):
    twin, _, batches = chunks()
    weights = dict(twin.named_parameters())
    for inputs, y in batches:
        expected = mse_loss(torch.func.functional_call(twin, weights, inputs), y)
        slopes = torch.autograd.grad(expected, list(weights.values()), create_graph=True)
        weights = {name: w - RATE * g for (name, w), g in zip(weights.items(), slopes, strict=True)}
    expected.backward()
    model, cache, batches = chunks()
    sets = [maml.PerStep(batches[:3])], [batches[3]]
    loss = maml.meta_backward(model, mse_loss, *sets, steps=3, lr=RATE, **limits).loss
    assert len(cache.keys) == cache.length == 4
    torch.testing.assert_close((loss, model.weight.grad), (expected.detach(), twin.weight.grad))


def test_the_check_and_hessian_products_leave_a_cache_empty():
    model, cache, batches = chunks()
    result = maml.check(model, mse_loss, batches[0])
    assert (result.policy.status, result.batched.status) == ("ok", "ok")
    vector = {name: torch.ones_like(p) for name, p in model.named_parameters()}
    product = maml.hvp(model, mse_loss, batches[0], vector)
    torch.testing.assert_close(maml.Hessian(model, mse_loss, [batches[0]]) @ vector, product)
    assert len(cache.keys) == cache.length == 0


class Labelled(tuple):
    def __new__(cls, total, notes):
        pair = super().__new__(cls, (total, notes))
        pair.label = "pair"
        return pair


OWN, NAMED = type("Own", (tuple,), {}), namedtuple("Named", "total notes")


@pytest.mark.parametrize("pack", [tuple, OWN, NAMED._make, lambda items: Labelled(*items)])
def test_a_tensor_in_any_tuple_is_the_tasks_own(pack):
    def middle(self, h):
        total, notes = self.held[0]
        assert notes is self.seen
        assert type(self.held[0]) is kind
        return h * total.add_(1).clone()

    model, x = Stateful(middle), torch.randn(4, 3)
    model.held = [pack([torch.zeros(()), model.seen])]
    kind = type(model.held[0])
    fast = maml.adapt(model, mse_loss, (x, x[:, :1]), steps=2, lr=0.0)
    torch.testing.assert_close(fast(x), model.head(model.body(x).tanh() * 3))
    assert model.held[0][0] == 0
