import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from maml import UserError
from maml.data import load_omniglot_images, load_toy
from maml.data.sets.glyphs import draw_glyphs
from maml.gan.quality import controls, distances, mode_coverage, pyramid


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def swd(real, fake):
    return distances(real, fake, seeded())["swd"]


@pytest.fixture(scope="module")
def glyphs():
    """Two independent samples of 600 drawings."""
    drawings = torch.from_numpy(draw_glyphs(100, np.random.RandomState(0))) / 127.5 - 1
    return drawings[:, :6].flatten(0, 1), drawings[:, 6:12].flatten(0, 1)


def assert_controls_fail(real, other, factor):
    floor = swd(real, other)
    scores = {name: swd(real, spoilt) / floor for name, spoilt in controls(other, seeded()).items()}
    assert set(scores) == {"shuffled", "blurred", "collapsed"}
    assert min(scores.values()) > factor, scores


def test_controls_score_far_worse_than_the_floor_on_glyphs(glyphs):
    assert_controls_fail(*glyphs, factor=6)


@pytest.mark.slow
@pytest.mark.real_data
def test_controls_score_far_worse_than_the_floor_on_omniglot(real_data_root):
    omniglot = load_omniglot_images(real_data_root)
    real, other = (split.sample(2000, seeded())[0] for split in (omniglot.test, omniglot.train))
    assert_controls_fail(real, other, factor=10)


def test_controls_score_worse_than_the_floor_on_points():
    toy = load_toy("8gaussians")
    assert_controls_fail(*(split.sample(5000, seeded())[0] for split in (toy.test, toy.train)), factor=4)


def test_raw_pixels_would_miss_the_shuffled_control(glyphs):
    real, other = (images.flatten(1) for images in glyphs)
    assert swd(real, controls(other, seeded())["shuffled"]) < 1.5 * swd(real, other)


def test_lost_contrast_and_a_shift_in_brightness_show(glyphs):
    real, other = glyphs
    floor = swd(real, other)
    scores = [swd(real, other.mean() + contrast * (other - other.mean())) for contrast in (0.8, 0.5)]
    assert 3 * floor < scores[0] < scores[1]
    assert swd(real, other + 0.2) > 3 * floor


def test_controls_are_what_they_say(glyphs):
    real = glyphs[0].clone()
    spoilt = controls(real, seeded())
    assert real.equal(glyphs[0])
    assert spoilt["shuffled"].sort(0).values.equal(real.sort(0).values)
    assert spoilt["collapsed"].shape == real.shape
    assert (spoilt["collapsed"].unique(dim=0) == real).flatten(1).all(1).sum() == 1
    taps = torch.exp(-0.5 * torch.arange(-3.0, 4.0) ** 2)
    kernel = taps.outer(taps)[None, None] / taps.sum() ** 2
    torch.testing.assert_close(spoilt["blurred"], F.conv2d(F.pad(real, [3] * 4, "reflect"), kernel))


@pytest.mark.parametrize(("n", "m"), [(12, 12), (7, 12), (12, 1)])
def test_on_a_line_it_is_the_wasserstein_distance(n, m):
    a, b = torch.randn(n + m, 1, generator=seeded(), dtype=torch.float64).split([n, m])
    exact = (a.repeat(m, 1).sort(0).values - b.repeat(n, 1).sort(0).values).abs().mean()
    assert distances(a, b, seeded()) == {"swd": pytest.approx(exact.item(), rel=1e-5)}


def test_a_shift_in_the_plane_costs_its_mean_projection():
    points = torch.randn(100, 2, generator=seeded())
    assert swd(points, points + torch.tensor([3.0, 4.0])) == pytest.approx(5 * 2 / math.pi, rel=0.1)


def test_the_pyramid_matches_convolutions_in_float64():
    images = torch.randn(3, 1, 27, 30, generator=seeded(), dtype=torch.float64)
    taps = torch.tensor([1, 4, 6, 4, 1], dtype=torch.float64) / 16

    def smooth(x):
        return F.conv2d(F.pad(x, [2] * 4, "reflect"), taps.outer(taps)[None, None])

    *details, rest = pyramid(images.float().numpy())
    assert len(details) == 2
    for detail in details:
        smaller, spread = smooth(images)[..., ::2, ::2], torch.zeros_like(images)
        spread[..., ::2, ::2] = 4 * smaller
        np.testing.assert_allclose(detail, images - smooth(spread), atol=1e-5)
        images = smaller
    np.testing.assert_allclose(rest, images, atol=1e-5)


@pytest.mark.parametrize(
    ("shape", "scales"),
    [((1, 28, 28), [28, 14, 7]), ((3, 64, 64), [64, 32, 16, 8]), ((2, 15, 40), [15, 8]), ((5, 1, 3), [1])],
)
def test_any_shape_with_unequal_counts(shape, scales):
    real, fake = torch.randn(5, *shape, generator=seeded()).split([3, 2])
    scores = distances(real, fake.bfloat16().requires_grad_(), seeded())
    assert list(scores) == ["swd", *(f"swd_{scale}" for scale in scales)]
    assert scores.pop("swd") == pytest.approx(np.mean(list(scores.values())))
    assert min(scores.values()) > 0
    assert swd(real, real) == 0
    assert {spoilt.shape for spoilt in controls(real, seeded()).values()} == {real.shape}


def test_the_generator_alone_decides(glyphs):
    real, other = (images[:8] for images in glyphs)
    with torch.autocast("cpu"):
        inside = swd(real, other)
    assert inside == swd(real, other) != distances(real, other, seeded(1))["swd"]


def test_blank_real_images_give_a_finite_score():
    blank = torch.ones(4, 1, 16, 16)
    assert swd(blank, blank) == 0
    assert 0 < swd(blank, -blank) < 10


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_sample_that_is_not_finite_gives_nan(value):
    for real in (torch.ones(4, 2), torch.ones(4, 1, 16, 16)):
        fake = real.clone()
        fake.view(-1)[0] = value
        scores = distances(real, fake, seeded())
        assert scores.keys() == distances(real, real, seeded()).keys()
        assert all(map(math.isnan, scores.values()))
        coverage = mode_coverage(fake, real)
        assert coverage.pop("modes") == 4
        assert all(map(math.isnan, coverage.values()))


def test_mismatched_or_empty_sets_are_named():
    for fake, cause in [
        (torch.ones(4, 3), r"shape \(2,\), but .* \(3,\)"),
        (torch.ones(0, 2), "at least one"),
    ]:
        with pytest.raises(UserError, match=cause):
            swd(torch.ones(4, 2), fake)


@pytest.mark.parametrize("modes", [8, 25])
def test_modes_count_only_with_a_fair_and_concentrated_share(modes):
    toy = load_toy(f"{modes}gaussians")
    points, labels = toy.train.sample(5000, seeded())
    assert mode_coverage(points, toy.centres) == {"modes_covered": modes, "modes": modes, "near_a_mode": 1}
    starved = torch.cat([points[labels > 1], points[labels == 0][:10]])
    assert mode_coverage(starved, toy.centres)["modes_covered"] == modes - 2
    assert mode_coverage(points[:1].repeat(99, 1), toy.centres)["modes_covered"] == 1
    haze = mode_coverage((torch.rand(5000, 2, generator=seeded()) * 2 - 1) * 1.5, toy.centres)
    assert haze["modes_covered"] == 0
    assert haze["near_a_mode"] < 0.4
