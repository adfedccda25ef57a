import pytest
import torch

from maml import UserError
from maml.data import load_glyphs, tasks_from_dataset
from maml.data.sampling.training_episodes import augment_training, resize_training

PLAIN = {"ways": 5, "queries": 1, "shift": 0, "mirror": False}


@pytest.fixture(scope="module")
def tasks():
    return load_glyphs(ways=5, shots=1, queries=1)


def vary_training(tasks, *, ways, queries, **augmentation):
    return augment_training(resize_training(tasks, {"ways": ways, "queries": queries}, {}), **augmentation)


def draw(tasks, split="train", **changes):
    return getattr(vary_training(tasks, **PLAIN | changes), split).sample(8, torch.Generator().manual_seed(0))


def images(episodes):
    return torch.cat([episodes.support[0], episodes.query[0]], dim=1)


def test_only_training_tasks_change(tasks):
    changes = {"ways": 7, "queries": 3, "shift": 2, "mirror": True, "warp": 0.1}
    assert vary_training(tasks, **changes).outputs == 7
    assert draw(tasks, **changes).query[0].shape == (8, 21, *tasks.input_shape)
    for split in ("validation", "test"):
        assert torch.equal(images(draw(tasks, split, **changes)), images(draw(tasks, split)))


def test_each_image_is_shifted_by_itself_with_its_border_repeated(tasks):
    plain, shifted = (images(draw(tasks, shift=shift)).flatten(0, 1) for shift in (0, 1))
    padded, size = torch.nn.functional.pad(plain, (1, 1, 1, 1), mode="replicate"), plain.shape[-1]
    crops = torch.stack([padded[..., y : y + size, x : x + size] for y in range(3) for x in range(3)])
    matches = (crops == shifted).flatten(2).all(dim=2)
    assert matches.any(dim=0).all()
    assert matches.any(dim=1).all()


def test_a_class_is_mirrored_as_a_whole(tasks):
    plain, varied = images(draw(tasks)), images(draw(tasks, mirror=True))
    same, mirrored = ((varied == other).flatten(2).all(dim=2) for other in (plain, plain.flip(-1)))
    assert (same ^ mirrored).all()
    assert torch.equal(mirrored[:, :5], mirrored[:, 5:])
    assert 10 < mirrored[:, :5].sum() < 30


def test_a_warp_moves_each_image_by_itself_and_by_at_most_its_share_of_the_side():
    line = torch.linspace(0, 1, 21)
    places = torch.stack(torch.meshgrid(line, line, indexing="xy"))  # Each pixel says where it is.
    ramps = tasks_from_dataset(
        (places.repeat(120, 1, 1, 1), torch.arange(120) % 40), ways=5, shots=1, queries=1
    )
    warped = images(draw(ramps, warp=0.15)).flatten(0, 1)
    assert (warped.min(), warped.max()) == (0, 1)
    moves = warped - places
    assert moves.abs().max() < 0.155
    centres = moves[:, :, 10, 10]
    assert len(centres.unique(dim=0)) == len(centres)
    assert (centres.amin(dim=0) < -0.13).all()
    assert (centres.amax(dim=0) > 0.13).all()


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"ways": 10**5}, "train_ways"), ({"queries": 99}, "train_queries"), ({"shift": 99}, "pixels a side")],
)
def test_what_the_data_cannot_give_is_refused(tasks, changes, message):
    with pytest.raises(UserError, match=message):
        draw(tasks, **changes)


def test_only_images_are_shifted():
    vectors = tasks_from_dataset((torch.rand(120, 3), torch.arange(120) % 40), ways=5, shots=1, queries=1)
    with pytest.raises(UserError, match="needs images"):
        draw(vectors, shift=1)
