"""Whatever a call depends on is followed, or makes a new signature."""

import types

import pytest
import torch
from torch import nn

import maml
from tests.support.replays import assert_like_eager, recordings, remarks, replays

SCALE = 1.0


class Settings:
    power = 2


def change_mode(s):
    s.model.eval()


def freeze(s):
    s.model[0].bias.requires_grad_(False)


def replace_parameter(s):
    s.model[0].weight = nn.Parameter(torch.randn_like(s.model[0].weight))


def replace_data(s):
    s.model[0].weight.data = torch.randn_like(s.model[0].weight)


def replace_layer(s):
    s.model[2] = nn.Sigmoid()


def tie(s):
    s.model[3].weight = s.model[0].weight


def add_hook(s):
    s.model[0].register_forward_hook(lambda module, inputs, output: 2 * output)


def hook_gradient(s):
    s.model[0].weight.register_hook(torch.neg)


def change_attribute(s):
    s.model[1].p = 0.1


def change_option(s):
    s.options["shift"] = [2.0]


def change_item(s):
    s.options["shift"][0] = 3.0


def change_global(s):
    s.patch.setitem(globals(), "SCALE", 5.0)


def change_class(s):
    s.patch.setattr(Settings, "power", 4)


def change_shape(s):
    s.size = 1, 3


def change_argument(s):
    s.factor = 3


def change_strides(s):
    s.layout = lambda x: x.T.contiguous().T


def change_dtype(s):
    s.model.float()
    s.layout = torch.Tensor.float


@pytest.mark.parametrize(
    "change",
    [
        *(change_mode, freeze, replace_parameter, replace_data, replace_layer, tie, add_hook, hook_gradient),
        *(change_attribute, change_option, change_item, change_global, change_class, change_shape),
        *(change_argument, change_strides, change_dtype),
    ],
)
def test_a_change_between_replays_takes_effect(change, monkeypatch):
    def scenario(wrap):
        monkeypatch.undo()
        model = nn.Sequential(nn.Linear(3, 3), nn.Dropout(), nn.Tanh(), nn.Linear(3, 3)).double()
        s = types.SimpleNamespace(model=model, options={"shift": [1.0]}, settings=Settings())
        s.size, s.factor, s.layout, s.patch = (4, 3), 2, torch.Tensor.double, monkeypatch

        @wrap
        def step(x, factor):
            loss = (
                (SCALE * factor * s.model(x.flatten().view(-1, 3)) + s.options["shift"][0])
                .pow(s.settings.power)
                .sum()
            )
            loss.backward()
            return loss

        def call(index):
            if index == 4:
                change(s)
            model.zero_grad()
            return step(s.layout(torch.randn(s.size, dtype=torch.float64)), s.factor)

        return model, call

    assert replays(assert_like_eager(scenario, calls=8)) >= 4


def test_signatures_that_alternate_are_all_kept():
    def scenario(wrap):
        model = nn.Sequential(nn.Linear(3, 3), nn.Dropout())
        steps = [wrap(lambda x, mode=mode: model.train(mode)(x).detach()) for mode in (True, False)]
        return model, lambda index: (steps[index % 2](torch.randn(1 + index % 4, 3)), model.training)

    policy = assert_like_eager(scenario, calls=17)
    assert (recordings(policy), replays(policy)) == (5, 8)


def test_a_branch_on_a_mask_is_replayed_either_way():
    def scenario(wrap):
        model = nn.Sequential(nn.BatchNorm1d(1), nn.Dropout())

        @wrap
        def step(x, mask):
            y = model(x).detach()
            return y if mask.all() else y * mask

        return model, lambda index: step(torch.randn(3, 1), torch.tensor([[1], [index % 6 < 3], [1]]))

    policy = assert_like_eager(scenario, calls=12)
    assert (recordings(policy), replays(policy)) == (2, 8)


def test_the_branch_that_a_mask_closes_does_not_run():
    table = torch.arange(3.0)
    step = maml.compile(lambda index: table[index] if (index < 3).all() else -table[:1])
    assert [step(torch.tensor([1])) for _ in range(3)] == [1] * 3
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        assert step(torch.tensor([7])) == 0
    assert "aten::index" not in {event.name for event in profile.events()}


def test_one_tensor_in_two_places_is_a_signature_of_its_own():
    subtract, x, y = maml.compile(lambda a, b: a - b), torch.randn(3), torch.randn(3)
    for a, b in [(x, x)] * 3 + [(x, y)] * 3:
        assert torch.equal(subtract(a, b), a - b)


def test_a_batch_in_a_closure_and_a_counter_beside_it_may_change_freely():
    batch, state = torch.zeros(2), types.SimpleNamespace(factor=2, finished_calls=0)
    double = maml.compile(lambda: state.factor * batch)
    with maml.Policy() as policy:
        for state.finished_calls in range(5):
            batch = torch.randn(2)
            assert torch.equal(double(), 2 * batch)
    assert (recordings(policy), replays(policy)) == (1, 3)


def test_a_value_that_keeps_changing_stops_the_recording_and_old_signatures_are_still_replayed():
    schedule, x = types.SimpleNamespace(), torch.ones(())
    scale = maml.compile(lambda: schedule.rate * x)

    def run(rates):
        return [scale().item() for schedule.rate in rates]

    with maml.Policy() as policy:
        with pytest.warns(maml.PolicyWarning, match="`rate` keeps changing"):
            assert run([0, 0, *range(1, 100)]) == [0, 0, *range(1, 100)]
        assert run([0]) == [0]
    assert recordings(policy) < 10
    assert replays(policy) == 1


@pytest.mark.filterwarnings("error::maml.PolicyWarning")
def test_a_value_that_changes_now_and_then_is_recorded_anew_without_limit():
    schedule = types.SimpleNamespace()
    scale = maml.compile(lambda x: schedule.rate * x)
    with maml.Policy() as policy:
        for schedule.rate in range(30):
            assert [scale(torch.ones(())) for _ in range(12)] == [schedule.rate] * 12
    assert (recordings(policy), replays(policy)) == (30, 300)


@pytest.mark.filterwarnings("ignore::maml.PolicyWarning")
@pytest.mark.parametrize(("sizes", "fewest_replays"), [(12, 330), (1000, 0)])
def test_sizes_that_vary_are_recorded_only_as_far_as_they_recur(sizes, fewest_replays):
    total, generator = maml.compile(lambda x: x.sum()), torch.Generator().manual_seed(0)
    with maml.Policy() as policy:
        for size in torch.randint(sizes, (400,), generator=generator).tolist():
            assert total(torch.ones(size)) == size
    assert recordings(policy) <= 12
    assert replays(policy) >= fewest_replays


@pytest.mark.parametrize("second", [torch.Tensor.detach, lambda x: torch.from_numpy(x.numpy())])
def test_arguments_that_share_memory_are_a_signature_of_their_own(second):
    step = maml.compile(lambda weight, anchor: weight.add_(1) - anchor)
    with maml.Policy() as policy:
        for _ in range(3):
            assert step(torch.zeros(1), torch.zeros(1)) == 1
        for _ in range(3):
            x = torch.zeros(1)
            assert step(x, second(x)) == 0
    assert (recordings(policy), replays(policy)) == (2, 2)
    assert any("shares memory" in remark for remark in remarks(policy, "made"))
