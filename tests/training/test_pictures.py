import pytest
import torch

from maml.data import Episodes
from maml.training.jobs.pictures import draw_contours, draw_episode, draw_fits

TITLE = "the images of " + "/a/long/path" * 6


def episode():
    images = (torch.zeros(1, 20, 1, 4, 4), torch.arange(20)[None])
    return draw_episode(Episodes(images, images), [torch.eye(20)[None]] * 2, TITLE)


def fits():
    x = torch.linspace(-5, 5, 9).expand(4, 9)[..., None]
    return draw_fits(Episodes((x, x.sin()), (x, x.sin())), [x.cos()] * 11, TITLE)


def contours():
    points = torch.linspace(-1, 1, 20).view(10, 2)
    return draw_contours(points, points / 2, lambda grid: grid.sum(dim=1), TITLE)


@pytest.mark.parametrize("draw", [episode, fits, contours])
def test_a_picture_fits_tensorboards_card_with_nothing_cut_off(draw):
    picture = draw()
    assert picture.shape[2] == 2 * 350
    assert picture.min() == 0
    for edge in (picture[:, 0], picture[:, -1], picture[:, :, 0], picture[:, :, -1]):
        assert edge.min() == 255
