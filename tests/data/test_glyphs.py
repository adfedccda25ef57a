import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy

from maml import UserError
from maml.data import load_glyphs
from maml.data.sets.glyphs import draw_glyphs
from maml.models import Conv4


@pytest.fixture(scope="module")
def tasks():
    return load_glyphs(ways=5, shots=1, queries=2)


def test_format_and_label(tasks):
    inputs, labels = tasks.train.sample(3, torch.Generator()).query
    assert (tasks.label, tasks.input_shape, tasks.outputs) == ("glyphs (synthetic)", (1, 28, 28), 5)
    assert (inputs.shape, inputs.dtype, labels.dtype) == ((3, 10, 1, 28, 28), torch.float32, torch.int64)
    assert (inputs.min(), inputs.max()) == (0, 1)


def test_every_drawing_is_distinct_and_mostly_paper(tasks):
    images = tasks.train.examples.numpy()
    ink = images.mean((1, 2, 3)) / 255
    assert len({image.tobytes() for image in images}) == 22_000
    assert 0.01 < ink.min() < ink.max() < 0.3


def test_the_seed_alone_decides_the_drawings(tasks):
    again = draw_glyphs(20, np.random.RandomState(0))
    assert np.array_equal(again.reshape(-1, 1, 28, 28), tasks.train.examples[:400])


def test_sampled_splits_share_no_image(tasks):
    def seen(sampler):
        images = sampler.sample(200, torch.Generator().manual_seed(0)).query[0].flatten(0, 1)
        return {image.tobytes() for turns in range(4) for image in images.rot90(turns, (2, 3)).numpy()}

    train, validation, test = seen(tasks.train), seen(tasks.validation), seen(tasks.test)
    assert len(train | validation | test) == len(train) + len(validation) + len(test)


def test_an_untrained_network_does_badly_but_beats_chance(tasks):
    episodes = tasks.test.sample(60, torch.Generator().manual_seed(0))
    right = []
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        for x, y, query, answer in zip(*episodes.support, *episodes.query, strict=True):
            model = Conv4(tasks.input_shape, 5)
            cross_entropy(model(x), y).backward()
            with torch.no_grad():
                for parameter in model.parameters():
                    parameter -= 0.4 * parameter.grad
                right.append(model(query).argmax(1) == answer)
    assert 0.24 < torch.cat(right).float().mean() < 0.5


def test_too_many_ways_names_the_split():
    with pytest.raises(UserError, match="validation split of glyphs has only 100 classes"):
        load_glyphs(ways=101, shots=1, queries=1)
