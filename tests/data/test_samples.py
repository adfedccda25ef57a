import pickle
import random

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import ChainDataset, TensorDataset

from maml import UserError
from maml.data import from_dataset, load_omniglot_images, load_toy
from maml.data.sampling.samples import from_images, split_by_name
from maml.data.sets.toy import DISTRIBUTIONS

PIXELS = np.random.RandomState(0).randint(256, size=(6, 5, 3), dtype=np.uint8)
EXPECTED = torch.from_numpy(PIXELS).permute(2, 0, 1) / 127.5 - 1


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def splits(samples):
    return samples.train, samples.validation, samples.test


def one(item, **options):
    inputs, labels = from_dataset([item] * 3, **options).train.sample(1, seeded())
    assert (inputs.dtype, labels.dtype) == (torch.float32, torch.int64)
    return inputs[0], labels.item()


@pytest.fixture(params=["bytes", "dataset"])
def numbered(request):
    """100 one-pixel images whose value and label are their index."""
    images, labels = np.arange(100, dtype=np.uint8).reshape(100, 1, 1, 1), np.arange(100)
    if request.param == "dataset":
        return from_dataset(TensorDataset(torch.from_numpy(images), torch.from_numpy(labels)), classes=100)
    return from_images("set", images, labels, labels, split_by_name(list(map(str, labels)), labels * 0, 10))


def test_splits_are_disjoint_and_drawn_without_replacement(numbered):
    assert [split.size for split in splits(numbered)] == [80, 10, 10]
    drawn = [split.sample(split.size, seeded(seed)) for seed, split in enumerate(splits(numbered))]
    images, labels = map(torch.cat, zip(*drawn, strict=True))
    assert sorted(labels.tolist()) == list(range(100))
    torch.testing.assert_close(images.flatten(), labels / 127.5 - 1)


def test_more_than_there_are_repeats_evenly(numbered):
    counts = numbered.test.sample(25, seeded())[1].unique(return_counts=True)[1]
    assert sorted(counts.tolist()) == [2] * 5 + [3] * 5


def test_the_generator_alone_decides(numbered):
    generator, state = seeded(), torch.get_rng_state()
    first, second = (numbered.train.sample(8, generator)[1] for _ in range(2))
    assert not first.equal(second)
    assert first.equal(pickle.loads(pickle.dumps(numbered)).train.sample(8, seeded())[1])
    assert state.equal(torch.get_rng_state())


def test_a_split_by_name_ignores_order_and_takes_each_groups_share():
    groups = np.repeat([0, 1, 2, 3], [200, 100, 1, 1])
    names = np.array([f"{index}.png" for index in range(len(groups))])
    rows, again = split_by_name(names, groups, 30), split_by_name(names[::-1], groups[::-1], 30)
    for split in rows:
        assert list(names[rows[split]]) == list(names[::-1][again[split]])
    assert np.bincount(groups[rows["train"]]).tolist() == [160, 80, 1, 1]
    assert np.bincount(groups[rows["test"]]).tolist() == [20, 10]


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
def test_toy_splits_differ_under_one_seed_and_repeat(distribution):
    toy = load_toy(distribution)
    points = [split.sample(50, seeded())[0] for split in splits(toy)]
    assert len(torch.cat(points).unique(dim=0)) == 150
    assert points[0].equal(toy.train.sample(50, seeded())[0])
    assert (toy.label, toy.shape, toy.train.size) == (f"{distribution} (synthetic)", (2,), None)


@pytest.mark.parametrize(("count", "gap", "deviation"), [(8, 1.0826, 0.01414), (25, 0.7072, 0.01768)])
def test_mixtures_are_as_published(count, gap, deviation):
    toy = load_toy(f"{count}gaussians")
    points, labels = toy.train.sample(20_000, seeded())
    assert len(toy.classes) == len(labels.unique()) == count
    assert torch.pdist(toy.centres).min() == pytest.approx(gap, abs=1e-3)
    assert (points - toy.centres[labels]).std() == pytest.approx(deviation, rel=0.02)


def test_the_swiss_roll_is_a_spiral():
    toy = load_toy("swiss_roll")
    points = toy.train.sample(5000, seeded())[0] * 7.5
    angle = torch.linspace(1.5 * torch.pi, 4.5 * torch.pi, 2000)
    gaps = torch.cdist(points, torch.stack([angle * angle.cos(), angle * angle.sin()], 1)).amin(1)
    assert gaps.square().mean().sqrt() == pytest.approx(0.25, rel=0.05)
    assert (toy.centres, toy.classes) == (None, ())
    with pytest.raises(UserError, match="8gaussians, 25gaussians, swiss_roll"):
        load_toy("ring")


@pytest.mark.parametrize(
    ("item", "options"),
    [
        (PIXELS, {}),
        (PIXELS[::-1].copy()[::-1] / 255, {}),
        ((Image.fromarray(PIXELS), 7), {}),
        (((EXPECTED + 1) / 2,), {}),
        ({"image": EXPECTED.double().requires_grad_()}, {"value_range": (-1, 1)}),
    ],
)
def test_an_image_in_any_form_reads_alike(item, options):
    image, label = one(item, **options)
    torch.testing.assert_close(image, EXPECTED)
    assert label == 0
    assert not image.requires_grad


def test_grey_images_get_a_channel_and_vectors_are_left_alone():
    for grey in (PIXELS[..., 0], Image.fromarray(PIXELS[..., 0])):
        torch.testing.assert_close(one(grey)[0], EXPECTED[:1])
    for vector in ([5.0, -9.0], np.array([5, -9]), (torch.tensor([5.0, -9.0]), 1)):
        assert one(vector)[0].tolist() == [5, -9]


def test_size_crops_the_centre():
    wide = np.zeros((20, 200), np.uint8)
    wide[:, 50:150] = 255
    for item in (wide, Image.fromarray(wide)):
        torch.testing.assert_close(one(item, size=8)[0], torch.ones(1, 8, 8))


@pytest.mark.parametrize("label", [1, 1.0, np.int32(1), torch.tensor([1]), "dog"])
def test_a_label_in_any_form_reads_alike(label):
    assert one((PIXELS, label), classes=["cat", "dog"])[1] == 1


def test_reads_lazily_and_seeds_random_transforms_without_a_trace():
    class Noisy:
        classes, reads = ("a", "b"), 0

        def __len__(self):
            return 100_000

        def __getitem__(self, index):
            self.reads += 1
            return [torch.rand(()).item(), np.random.rand(), random.random()], index % 2

    def states():
        return torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()

    dataset, before = Noisy(), states()
    samples = from_dataset(dataset)
    first, again, other = (samples.train.sample(4, seeded(seed))[0] for seed in (0, 0, 1))
    assert first.equal(again)
    assert (first != other).all()
    assert (dataset.reads, samples.classes, samples.test.size, states()) == (13, ("a", "b"), 5000, before)


@pytest.mark.parametrize(
    ("dataset", "options", "cause"),
    [
        ([], {}, "empty"),
        ([PIXELS] * 2, {}, "2 of the 3"),
        (ChainDataset([]), {}, "__len__"),
        ([EXPECTED] * 3, {}, r"value_range is \(0, 1\)"),
        ([PIXELS] * 3, {"value_range": (1, 0)}, "lower first"),
        ([PIXELS] * 3, {"classes": 2}, "no label"),
        ([PIXELS] * 3, {"classes": -1}, "classes must be"),
        ([(PIXELS, 2)] * 3, {"classes": 2}, "label is 2"),
        ([PIXELS, PIXELS[:2], PIXELS], {}, "Item 1 .* shape"),
        ([[1.0], [1.0], [np.nan]], {}, "Item 2 .* NaN"),
        (["a.png"] * 3, {}, "not a tensor"),
        ([{"photo": PIXELS}] * 3, {}, "photo"),
    ],
)
def test_a_bad_data_set_is_named(dataset, options, cause):
    with pytest.raises(UserError, match=cause):
        [split.sample(1, seeded()) for split in splits(from_dataset(dataset, **options))]


@pytest.mark.real_data
def test_omniglot_holds_out_two_drawings_of_every_character_twice(real_data_root):
    omniglot = load_omniglot_images(real_data_root)
    assert len(np.unique(np.concatenate([split.rows for split in splits(omniglot)]))) == 32_460
    for split, each in zip(splits(omniglot), (16, 2, 2), strict=True):
        assert np.bincount(split.rows // 20).tolist() == [each] * 1623
    images, labels = omniglot.test.sample(3246, seeded())
    assert (labels == omniglot.classes.index("Latin")).sum() == 26 * 2
    assert (len(omniglot.classes), omniglot.shape) == (50, (1, 28, 28))
    assert (images.median(), images.max()) == (-1, 1)
