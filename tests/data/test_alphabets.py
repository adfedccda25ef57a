from collections import Counter
from dataclasses import replace

import pytest
import torch

from maml import UserError
from maml.data import load_omniglot
from maml.data.sampling.class_splits import EpisodePlan
from maml.data.sampling.training_episodes import resize_training
from tests.support.jobs import checked_config

SIZES = {"small": 3, "middle": 5, "large": 20}
DRAWERS = 6


def load(*, ways=4, shots=2, queries=3, rotate=False):
    """An image's four pixels are its alphabet, its character, its drawer, and a mark that shows its turn."""
    places = [(a, c) for a, size in enumerate(SIZES.values()) for c in range(size)]
    images = torch.tensor([[[[[a, c], [d, -1.0]]] for d in range(DRAWERS)] for a, c in places])
    names = [f"{list(SIZES)[a]}/{c}" for a, c in places]
    rows = {names[n]: range(n * DRAWERS, (n + 1) * DRAWERS) for n in torch.randperm(len(names)).tolist()}
    plan = EpisodePlan(ways=ways, shots=shots, queries=queries, rotate=rotate)
    tasks = plan.tasks("x", images.flatten(0, 1), dict.fromkeys(("train", "validation", "test"), rows))
    return replace(tasks, train=replace(tasks.train, within_alphabet=True))


def draw(sampler, tasks=400):
    """(tasks, ways, examples, pixels)"""
    episodes = sampler.sample(tasks, torch.Generator().manual_seed(0))
    sets = [images.view(tasks, sampler.ways, -1, 4) for images, _ in (episodes.support, episodes.query)]
    return torch.cat(sets, dim=2).long()


def test_a_task_has_one_alphabet_and_one_drawer_for_each_shot_and_query():
    alphabets, characters, drawers, _ = draw(load().train).unbind(-1)
    assert (alphabets == alphabets[:, :1, :1]).all()
    assert (characters == characters[:, :, :1]).all()
    assert (drawers == drawers[:, :1]).all()
    assert {len(set(row)) for row in characters[:, :, 0].tolist()} == {4}
    assert {len(set(row)) for row in drawers[:, 0].tolist()} == {5}
    assert characters[alphabets == 2].unique().tolist() == list(range(20))
    assert drawers[:, 0, 0].unique().tolist() == list(range(DRAWERS))


def test_the_alphabets_that_are_large_enough_are_equally_likely():
    counts = Counter(draw(load().train)[:, 0, 0, 0].tolist())
    assert counts.keys() == {1, 2}
    assert 160 < counts[1] < 240


def test_a_task_is_turned_as_a_whole():
    turns = draw(load(rotate=True).train).argmin(-1)
    assert (turns == turns[:, :1, :1]).all()
    assert turns.unique().tolist() == [0, 1, 2, 3]


def test_larger_training_tasks_stay_within_one_alphabet():
    assert draw(resize_training(load(), {"ways": 6}, {}).train)[..., 0].unique().tolist() == [2]
    with pytest.raises(UserError, match=r"data.train_ways is too high.*train split has only 20 characters"):
        resize_training(load(), {"ways": 21}, {})


@pytest.mark.real_data
def test_lakes_test_draws_on_all_twenty_evaluation_alphabets_and_training_on_none(real_data_root):
    keys = ["data.split=lake", "data.within_alphabet=true", "data.ways=20", f"data.root={real_data_root}"]
    tasks = checked_config(["task=omniglot", *keys]).load_data()
    assert tasks.label == "omniglot (Lake split, within one alphabet)"
    source = {
        tasks.test.examples[row].numpy().tobytes(): (name.split("/")[0], drawer)
        for name, rows in zip(tasks.test.names, tasks.test.members, strict=True)
        for drawer, row in enumerate(rows)
    }
    episodes, seen = tasks.test.sample(200, torch.Generator().manual_seed(0)), set()
    for sets in zip(episodes.support[0], episodes.query[0], strict=True):
        (support,), (query,) = (
            {source[(255 * image).round().byte().numpy().tobytes()] for image in images} for images in sets
        )
        assert support[0] == query[0]
        assert support[1] != query[1]
        seen.add(support[0])
    assert len(seen) == 20
    assert not seen & {name.split("/")[0] for name in (*tasks.train.names, *tasks.validation.names)}


@pytest.mark.real_data
def test_a_split_that_scatters_the_alphabets_is_refused(real_data_root):
    with pytest.raises(UserError, match=r"validation split has only \d characters.*only lake"):
        load_omniglot(real_data_root, ways=20, shots=1, queries=1, within_alphabet=True)
