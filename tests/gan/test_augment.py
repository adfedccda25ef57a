"""The augmentation against a loop over images, and a penalty through it against finite differences."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import maml
from maml.gan.augment import DRAWS, augment
from tests.support.derivatives import assert_matches_finite_differences


def one_image(image, draws):
    brightness, saturation, contrast, down, right, top, left = draws.tolist()
    image = image + brightness - 0.5
    image = torch.lerp(image.mean(0).expand_as(image), image, 2 * saturation)
    image = torch.lerp(image.mean().expand_as(image), image, contrast + 0.5)
    height, width = image.shape[1:]
    a, b = int(height / 8 + 0.5), int(width / 8 + 0.5)
    y, x = int(down * (2 * a + 1)), int(right * (2 * b + 1))
    image = F.pad(image, (b, b, a, a))[:, y : y + height, x : x + width].clone()

    def cut(side, share):
        size = int(side / 2 + 0.5)
        start = int(share * (side + 1 - size % 2)) - size // 2
        return slice(max(start, 0), start + size)

    image[:, cut(height, top), cut(width, left)] = 0
    return image


@pytest.mark.parametrize("seed", range(20))
def test_it_is_the_loop_over_images(seed):
    draw, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    count, channels = draw.choice([1, 2, 5]), draw.choice([1, 3, 4])
    sides = draw.choices([1, 2, 7, 12, 28], k=2)
    images = torch.randn(count, *sides, channels, generator=generator).double().permute(0, 3, 1, 2)
    draws = torch.rand(count, DRAWS, generator=generator).double()
    expected = torch.stack(list(map(one_image, images, draws)))
    torch.testing.assert_close(augment(images, draws), expected)


@pytest.mark.parametrize("kind", ["two_sided", "r1"])
def test_a_penalty_is_taken_through_it_to_second_order(kind):
    torch.manual_seed(0)
    critic = nn.Sequential(nn.Conv2d(3, 2, 3, 2), nn.Tanh(), nn.Flatten(), nn.Linear(18, 1)).double()
    (real, fake), draws = torch.randn(2, 3, 3, 8, 8).double(), torch.rand(3, DRAWS)

    def penalty(weight, seen=lambda x: augment(x, draws)):
        def through(x):
            return torch.func.functional_call(critic, {"0.weight": weight}, seen(x))

        return maml.gradient_penalty(through, real, fake, kind=kind, generator=torch.Generator())

    for order in (1, 2):
        assert_matches_finite_differences(penalty, [critic[0].weight], order)
    assert abs(penalty(critic[0].weight) / penalty(critic[0].weight, torch.clone) - 1) > 0.01
    assert torch.autograd.gradgradcheck(
        lambda x: critic(augment(x, draws)), real.requires_grad_(), fast_mode=True
    )
