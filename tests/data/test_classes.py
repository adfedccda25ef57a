import math
from unittest.mock import Mock

import pytest
import torch

from maml import UserError
from maml.data import load_glyphs
from maml.data.sampling.classes import ClassSampler

# Example i of class c is the number 100 c + i. The classes have unequal sizes.
SIZES = [5, 9, 6, 5, 7, 8]
EXAMPLES = torch.tensor([[100.0 * c + i] for c, size in enumerate(SIZES) for i in range(size)])
MEMBERS = torch.arange(sum(SIZES)).split(SIZES)


@pytest.fixture(autouse=True, params=["scored", "picked"])
def _either_way_to_draw(request, monkeypatch):
    if request.param == "picked":
        monkeypatch.setattr("maml.data.sampling.classes.MOST_SCORED", 0)


def draw(tasks, seed=0):
    sampler = ClassSampler(EXAMPLES, MEMBERS, ways=3, shots=2, queries=3)
    return sampler.sample(tasks, torch.Generator().manual_seed(seed))


def test_each_label_is_one_class_and_no_example_repeats():
    episodes = draw(200)
    assert episodes.support[1].tolist() == [[0, 0, 1, 1, 2, 2]] * 200
    assert episodes.query[1].tolist() == [[0, 0, 0, 1, 1, 1, 2, 2, 2]] * 200
    inputs, labels = (torch.cat(pair, 1) for pair in zip(episodes.support, episodes.query, strict=True))
    for values, targets in zip(inputs[..., 0].tolist(), labels.tolist(), strict=True):
        assert len(set(values)) == 15
        assert len({value // 100 for value in values}) == 3
        assert len({(value // 100, label) for value, label in zip(values, targets, strict=True)}) == 3


def test_every_class_gets_every_label_equally_often():
    inputs, labels = draw(6000).support
    counts = torch.bincount((inputs[:, ::2, 0].long() // 100 * 3 + labels[:, ::2]).flatten(), minlength=18)
    assert (counts - 1000).abs().max() < 120  # four standard deviations


def test_every_example_serves_in_both_sets():
    episodes = draw(500)
    for inputs, _ in (episodes.support, episodes.query):
        assert torch.equal(inputs.unique(), EXAMPLES[:, 0])


def test_every_example_takes_every_place_equally_often():
    episodes = draw(6000)
    drawn = torch.cat([batch[0].view(18000, -1) for batch in (episodes.support, episodes.query)], 1).long()
    of_one_class = drawn[drawn[:, 0] // 100 == 1] % 100
    counts = torch.stack([torch.bincount(place, minlength=9) for place in of_one_class.T])
    assert (counts - len(of_one_class) / 9).abs().max() < 70  # four standard deviations


def test_one_huge_class_does_not_make_a_draw_larger(monkeypatch):
    rand = Mock(wraps=torch.rand)
    monkeypatch.setattr(torch, "rand", rand)
    rows = torch.arange(1_000_010)
    sampler = ClassSampler(rows[:, None], rows.split([5, 5, 1_000_000]), ways=3, shots=2, queries=3)
    assert sampler.sample(8, torch.Generator().manual_seed(0)).query[0].max() > 500_000
    assert max(math.prod(call.args[0]) for call in rand.call_args_list) == 8 * 3 * 5


def test_only_the_generator_decides():
    state = torch.get_rng_state()
    first = draw(4).query[0]
    with torch.device("meta"):
        assert torch.equal(first, draw(4).query[0])
    assert not torch.equal(first, draw(4, seed=1).query[0])
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("rotate", [True, False])
def test_a_class_has_one_rotation_in_a_task(rotate):
    images = torch.tensor([[0, 51], [102, 255]], dtype=torch.uint8).repeat(8, 1, 1, 1)
    stored = images.clone()
    sampler = ClassSampler(images, torch.arange(8).view(2, 4), 2, 2, 2, rotate)
    episodes = sampler.sample(200, torch.Generator().manual_seed(0))
    drawn = torch.cat([batch[0].view(200, 2, 2, 1, 4) for batch in (episodes.support, episodes.query)], 2)
    rotations = torch.tensor([[0, 0.2, 0.4, 1], [0.2, 1, 0, 0.4], [1, 0.4, 0.2, 0], [0.4, 0, 1, 0.2]])
    distance, turns = (drawn - rotations).abs().amax(-1).min(-1)
    assert distance.max() < 1e-6
    assert (turns == turns[..., :1]).all()
    assert len(turns[..., 0].unique(dim=0)) == (16 if rotate else 1)
    assert torch.equal(images, stored)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"ways": 7}, "ways is 7, but the train split has only 6 classes"),
        ({"shots": 5}, r"5 \+ 1 = 6, but the smallest class has only 5"),
        ({"rotate": True}, "square"),
    ],
)
def test_an_impossible_episode_is_refused(change, cause):
    with pytest.raises(UserError, match=cause):
        ClassSampler(EXAMPLES, MEMBERS, **{"ways": 6, "shots": 4, "queries": 1, **change})


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"ways": 1}, "ways must be a whole number of at least 2"),
        ({"shots": 0}, "shots must"),
        ({"queries": 1.5}, "queries must"),
        ({"queries": True}, "queries must"),
    ],
)
def test_a_size_that_is_no_count_is_refused(change, cause):
    with pytest.raises(UserError, match=cause):
        load_glyphs(**{"ways": 6, "shots": 4, "queries": 1, **change})
