import pytest
import torch
from torch import nn

from maml import UserError, models

PAIRS = ["MLP", "DCGAN", "ResNet"]
IMAGES = [(1, 28, 28), (3, 32, 32), (3, 64, 64), (2, 7, 21)]


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def build(name, shape=(1, 28, 28), *, width=8, classes=0, layer_norm=False):
    generator = getattr(models, f"{name}Generator")(shape, latent=5, width=width, classes=classes)
    return generator, getattr(models, f"{name}Critic")(
        shape, width=width, classes=classes, layer_norm=layer_norm
    )


@pytest.mark.parametrize("classes", [0, 3])
@pytest.mark.parametrize("shape", IMAGES)
@pytest.mark.parametrize("name", PAIRS)
def test_images_have_the_shape_and_every_weight_and_pixel_counts(name, shape, classes):
    generator, critic = build(name, shape, width=16, classes=classes, layer_norm=bool(classes))
    labels = [torch.arange(3)] * bool(classes)
    images = generator(50 * torch.randn(3, 5), *labels)
    assert images.shape == (3, *shape)
    assert images.abs().max() <= 1
    scores = critic(images, *labels)
    assert scores.shape == (3,)
    weights = [p for network in (generator, critic) for p in network.parameters() if p.ndim > 1]
    of_images, *of_weights = torch.autograd.grad(scores.sum(), [images, *weights])
    assert of_images.abs().sum(0).all()
    assert all(gradient.any() for gradient in of_weights)


def test_toy_samples_are_unbounded():
    generator, critic = build("MLP", (2,))
    points = generator(50 * torch.randn(9, 5))
    assert points.shape == (9, 2)
    assert points.abs().max() > 2
    assert critic(points[:1]).shape == (1,)


@pytest.mark.parametrize("layer_norm", [False, True])
@pytest.mark.parametrize("name", PAIRS)
def test_a_critic_scores_each_sample_alone_and_heeds_its_label(name, layer_norm):
    generator, critic = (network.double() for network in build(name, classes=3, layer_norm=layer_norm))
    assert any(isinstance(m, nn.LayerNorm | nn.GroupNorm) for m in critic.modules()) == layer_norm
    z, labels = torch.randn(3, 5).double(), torch.arange(3)
    x = generator(z, labels)
    torch.testing.assert_close(critic(x[:1], labels[:1]), critic(x, labels)[:1])
    assert (critic(x, labels) != critic(x, labels.roll(1))).all()
    assert (x - generator(z, labels.roll(1))).abs().max() > 1e-4


@pytest.mark.parametrize("shape", IMAGES[:3])
@pytest.mark.parametrize("name", PAIRS)
def test_a_new_pair_is_neither_flat_nor_saturated(name, shape):
    generator, critic = build(name, shape, width=32)
    images = generator(torch.randn(4, 5))
    (gradient,) = torch.autograd.grad(critic(images).sum(), images)
    assert 0.02 < images.std() < 0.9
    assert 0.02 < gradient.flatten(1).norm(dim=1).mean() < 3


def test_the_resnet_critic_has_the_size_of_the_published_one():
    convolutions = (3 * 9 + 3 + 7 * 128 * 9 + 128) * 128 + 10 * 128
    critic = models.ResNetCritic((3, 32, 32), width=128)
    assert sum(p.numel() for p in critic.parameters()) == convolutions + 129


@pytest.mark.parametrize("name", PAIRS[1:])
@pytest.mark.parametrize("shape", [(2,), (28, 28), (28, 28, 1), (1, 4, 4)])
def test_unfit_shapes_are_named(name, shape):
    with pytest.raises(UserError, match=f"{name}Generator needs images"):
        build(name, shape)
    with pytest.raises(UserError, match=f"{name}Critic needs images"):
        getattr(models, f"{name}Critic")(shape, width=8)


@pytest.mark.parametrize("name", PAIRS)
def test_bad_sizes_and_calls_are_named(name):
    for bad in ({"shape": 28}, {"shape": (0, 28, 28)}, {"width": 0}, {"classes": -1}, {"classes": True}):
        with pytest.raises(UserError, match=next(iter(bad))):
            build(name, **bad)
    generator, critic = build(name, classes=3)
    with pytest.raises(UserError, match="needs labels"):
        generator(torch.ones(2, 5))
    with pytest.raises(UserError, match="one int64 class index"):
        generator(torch.ones(2, 5), torch.eye(2, 3))
    with pytest.raises(UserError, match=r"\(N, 1, 28, 28\), not \(2, 1, 32, 32\)"):
        critic(torch.ones(2, 1, 32, 32), torch.arange(2))
    with pytest.raises(UserError, match="takes no labels"):
        build(name)[0](torch.ones(2, 5), torch.arange(2))
