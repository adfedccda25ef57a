"""Pictures of a generator's samples: uint8, of shape (3, height, width)."""

from collections.abc import Callable

import torch
from matplotlib.figure import Figure
from torch import Tensor

from maml.training.pictures import FONT_SIZE, add_legend, card, render

_GAP = 2
_SMALLEST_TILE = 56
_CONTOUR_POINTS = 96


def is_images(shape: tuple[int, ...]) -> bool:
    return len(shape) == 3 and shape[0] in (1, 3)


def to_bytes(images: Tensor) -> Tensor:
    """From [-1, 1]."""
    return images.nan_to_num().add(1).mul(127.5).round().clamp(0, 255).to(torch.uint8)


def draw_grid(images: Tensor, columns: int) -> Tensor:
    """Small images are enlarged by whole pixels, since a viewer would blur them."""
    zoom = max(1, _SMALLEST_TILE // images.shape[-1])
    tiles = to_bytes(images).repeat_interleave(zoom, 2).repeat_interleave(zoom, 3)
    rows, height, width = -(-len(tiles) // columns), tiles.shape[2] + _GAP, tiles.shape[3] + _GAP
    grid = torch.full((3, rows * height + _GAP, columns * width + _GAP), 96, dtype=torch.uint8)
    for index, tile in enumerate(tiles):
        top, left = index // columns * height, index % columns * width
        grid[:, top + _GAP : top + height, left + _GAP : left + width] = tile
    return grid


def draw_contours(real: Tensor, fake: Tensor, critic: Callable[[Tensor], Tensor], title: str) -> Tensor:
    """Points in the plane over the critic's score. The real ones set the frame."""
    low, high = real.amin(dim=0), real.amax(dim=0)
    low, high = low - (high - low) / 4, high + (high - low) / 4
    xs, ys = (torch.linspace(low[axis], high[axis], _CONTOUR_POINTS) for axis in (0, 1))
    scores = critic(torch.cartesian_prod(xs, ys)).view(len(xs), len(ys)).T.nan_to_num()
    figure = card(3.2, title)
    axes = figure.add_subplot(aspect="equal")
    contours = axes.contourf(xs.numpy(), ys.numpy(), scores.numpy(), levels=16, cmap="Greys_r", alpha=0.6)
    bar = figure.colorbar(contours, shrink=0.8)
    bar.set_label("critic's score", size=FONT_SIZE)
    for scale in (axes, bar.ax):
        scale.tick_params(labelsize=FONT_SIZE)
    axes.scatter(fake[:, 0], fake[:, 1], s=3, color="#0072b2", linewidths=0, label="generated")
    axes.scatter(real[:, 0], real[:, 1], s=3, color="#e69f00", linewidths=0, label="real")
    axes.set(xlim=(float(low[0]), float(high[0])), ylim=(float(low[1]), float(high[1])))
    add_legend(figure, axes, marker_scale=4)
    return render(figure)


def draw_points(points: Tensor) -> Tensor:
    figure = Figure(figsize=(5, 5), layout="constrained")
    figure.add_subplot(aspect="equal").scatter(points[:, 0], points[:, 1], s=5, color="#0072b2", linewidths=0)
    return render(figure)
