"""The jobs' pictures, as uint8 of shape (3, height, width). They use no pyplot, so no window opens.

``step_outputs`` holds the query outputs before adapting and after each inner step.
"""

import textwrap
from collections.abc import Callable, Sequence

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from torch import Tensor

from maml.data.sampling.episodes import Episodes

# TensorBoard shrinks a picture to a card 350 pixels wide, so all are laid out for that, at twice the pixels.
_WIDTH_INCHES, _DPI = 3.5, 200
_FONT_SIZE = 8
_TITLE_COLUMNS = 56
_MOST_CLASSES = 5
_MOST_ROWS = 3
_QUERY_ROW_HEIGHT = 1.3  # An image and its caption.
_RIGHT, _WRONG = "#0072b2", "#d55e00"
_GAP = 2
_SMALLEST_TILE = 56
_CONTOUR_POINTS = 96
_MOST_COLUMNS, _SIGNALS, _SHORTEST_SIGNAL = 11, 6, 17
_KINDS = {"real": "#e69f00", "generated": "#0072b2"}


def draw_episode(episodes: Episodes, step_outputs: Sequence[Tensor], title: str) -> Tensor:
    """The first task, one class a column: its support images, then its queries with their predictions."""
    support, support_labels = (tensor[0] for tensor in episodes.support)
    query, query_labels = (tensor[0] for tensor in episodes.query)
    before, after = (step_outputs[index][0].argmax(dim=-1).tolist() for index in (0, -1))
    classes = support_labels.unique().tolist()
    if len(classes) > _MOST_CLASSES:
        title, classes = f"{title}, {_MOST_CLASSES} of {len(classes)} classes", classes[:_MOST_CLASSES]
    support_rows = min(_MOST_ROWS, int(support_labels.bincount().max()))
    query_rows = min(_MOST_ROWS, int(query_labels.bincount().max()))
    height = support_rows + 0.2 + query_rows * _QUERY_ROW_HEIGHT

    figure = _card(0.64 * height + 0.6, f"{title}\nunder a query: its prediction before → after adapting")
    axes = figure.add_subplot()
    for column, label in enumerate(classes):
        axes.text(column + 0.5, 0, f"class {label}", ha="center", va="bottom", size=_FONT_SIZE)
        for row, image in enumerate(support[support_labels == label][:support_rows]):
            _place(axes, image, column, row)
        for row, index in enumerate((query_labels == label).nonzero().flatten().tolist()[:query_rows]):
            top = support_rows + 0.2 + row * _QUERY_ROW_HEIGHT
            _place(axes, query[index], column, top)
            right = after[index] == label
            verdict = f"{before[index]}→{after[index]} {'✓' if right else '✗'}"
            color = _RIGHT if right else _WRONG
            axes.text(column + 0.5, top + 1, verdict, ha="center", va="top", color=color, size=_FONT_SIZE)
    for name, middle in (("support", support_rows / 2), ("query", (support_rows + height) / 2)):
        axes.text(0, middle, name, rotation=90, ha="right", va="center", size=_FONT_SIZE)
    axes.set(xlim=(0, len(classes)), ylim=(height, 0))
    axes.set_axis_off()
    return render(figure)


def draw_fits(episodes: Episodes, step_outputs: Sequence[Tensor], title: str) -> Tensor:
    """One panel a task: the true curve, the support points, and the fit before and after adapting."""
    rows = -(-len(episodes) // 2)
    figure = _card(1.4 * rows + 0.8, title)
    panels = figure.subplots(rows, 2, sharex=True, sharey=True).flatten()
    steps = len(step_outputs) - 1
    for task, axes in enumerate(panels[: len(episodes)]):
        axes.tick_params(labelsize=_FONT_SIZE)
        grid, truth = (tensor[task].flatten().numpy() for tensor in episodes.query)
        fits = [outputs[task].flatten().numpy() for outputs in step_outputs]
        axes.plot(grid, truth, color="0.75", linewidth=3, label="truth")
        axes.plot(grid, fits[0], ":", color=_WRONG, label="before adapting")
        if steps > 1:
            axes.plot(grid, fits[1], "--", color=_RIGHT, linewidth=1, label="after step 1")
        axes.plot(grid, fits[-1], color=_RIGHT, label=f"after step {steps}")
        support = (tensor[task].flatten().numpy() for tensor in episodes.support)
        axes.plot(*support, "k^", markersize=4, label="support")
    # The truth sets the scale, so that one diverged fit does not flatten every panel.
    limit = 1.3 * episodes.query[1].abs().max().item()
    panels[0].set_ylim(-limit, limit)
    _add_legend(figure, panels[0])
    return render(figure)


def _card(height_inches: float, title: str) -> Figure:
    figure = Figure(figsize=(_WIDTH_INCHES, height_inches), dpi=_DPI, layout="constrained")
    lines = (textwrap.fill(line, _TITLE_COLUMNS) for line in title.splitlines())
    figure.suptitle("\n".join(lines), fontsize=_FONT_SIZE, parse_math=False)
    return figure


def _add_legend(figure: Figure, axes: Axes, marker_scale: float = 1) -> None:
    figure.legend(
        *axes.get_legend_handles_labels(),
        loc="outside lower center",
        ncols=3,
        frameon=False,
        fontsize=_FONT_SIZE,
        columnspacing=1,
        markerscale=marker_scale,
    )


def _place(axes: Axes, image: Tensor, left: float, top: float) -> None:
    pixels = image.permute(1, 2, 0) if len(image) == 3 else image.mean(dim=0)
    extent = (left + 0.04, left + 0.96, top + 0.96, top + 0.04)
    axes.imshow(pixels.clamp(0, 1).numpy(), cmap="gray", vmin=0, vmax=1, extent=extent)


def render(figure: Figure) -> Tensor:
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return torch.from_numpy(np.array(canvas.buffer_rgba())[..., :3]).permute(2, 0, 1)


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
    figure = _card(3.2, title)
    axes = figure.add_subplot(aspect="equal")
    contours = axes.contourf(xs.numpy(), ys.numpy(), scores.numpy(), levels=16, cmap="Greys_r", alpha=0.6)
    bar = figure.colorbar(contours, shrink=0.8)
    bar.set_label("critic's score", size=_FONT_SIZE)
    for scale in (axes, bar.ax):
        scale.tick_params(labelsize=_FONT_SIZE)
    for kind, points in (("generated", fake), ("real", real)):
        axes.scatter(points[:, 0], points[:, 1], s=3, color=_KINDS[kind], linewidths=0, label=kind)
    axes.set(xlim=(float(low[0]), float(high[0])), ylim=(float(low[1]), float(high[1])))
    _add_legend(figure, axes, marker_scale=4)
    return render(figure)


def draw_side_by_side(real: Tensor, fake: Tensor, columns: Sequence[str], title: str) -> Tensor:
    """Samples that are no images: the columns of a table or of short vectors, or else some signals."""
    sets = dict(zip(_KINDS, (real, fake.nan_to_num(posinf=0, neginf=0)), strict=True))
    if columns or real[0].numel() < _SHORTEST_SIGNAL:
        names = columns or [f"element {place}" for place in range(real[0].numel())]
        return _draw_columns({kind: rows.flatten(1).numpy() for kind, rows in sets.items()}, names, title)
    figure = _card(0.6 * _SIGNALS + 0.6, title)
    panels = figure.subplots(_SIGNALS, 2, sharex=True, sharey=True)
    for (kind, samples), side in zip(sets.items(), panels.T, strict=True):
        side[0].set_title(kind, size=_FONT_SIZE)
        for axes, sample in zip(side, samples, strict=False):
            # Time runs along the longest axis, and each channel is a line.
            lines = sample.movedim(int(np.argmax(sample.shape)), 0).reshape(max(sample.shape), -1)
            axes.plot(lines[:, :_MOST_COLUMNS].numpy(), linewidth=0.8)
            axes.tick_params(labelsize=_FONT_SIZE - 2)
    return render(figure)


def _draw_columns(sets: dict[str, np.ndarray], names: Sequence[str], title: str) -> Tensor:
    """A histogram of each column, and a plot of the two that are most correlated in the real data."""
    real, count = sets["real"], min(len(names), _MOST_COLUMNS)
    rows = -(-(count + (len(names) > 1)) // 2)
    figure = _card(1.1 * rows + 0.6, title + f", {count} of {len(names)} columns" * (count < len(names)))
    panels = [figure.add_subplot(rows, 2, place + 1) for place in range(count + (len(names) > 1))]
    for place, axes in enumerate(panels[:count]):
        low, high = np.quantile(
            np.concatenate([values[:, place] for values in sets.values()]), [0.002, 0.998]
        )
        margin = max(abs(low), 1) / 100 * (high - low <= 1e-12 * abs(low))  # A constant has no width.
        edges = np.linspace(low - margin, high + margin, 31).tolist()
        for kind, values in sets.items():
            axes.hist(values[:, place], edges, color=_KINDS[kind], alpha=0.55, label=kind)
        axes.set_yticks([])
        _name(axes.set_xlabel, names[place])
    if len(names) > 1:
        standard = (real - real.mean(axis=0)) / np.where(np.ptp(real, axis=0) > 0, real.std(axis=0), 1)
        ties = np.triu(abs(standard.T @ standard) + 1, k=1)
        x, y = np.unravel_index(ties.argmax(), ties.shape)
        for kind, values in reversed(sets.items()):
            panels[-1].scatter(values[:, x], values[:, y], s=1.5, color=_KINDS[kind], linewidths=0)
        _name(panels[-1].set_xlabel, names[x])
        _name(panels[-1].set_ylabel, names[y])
    for axes in panels:
        axes.tick_params(labelsize=_FONT_SIZE - 2)
        axes.locator_params(axis="x", nbins=3)
        for axis in (axes.xaxis, axes.yaxis):
            axis.get_offset_text().set_fontsize(_FONT_SIZE - 2)
    _add_legend(figure, panels[0])
    return render(figure)


def _name(label: Callable[..., object], heading: str) -> None:
    label(textwrap.fill(heading, 24, max_lines=1, placeholder="…"), size=_FONT_SIZE - 1, parse_math=False)


def draw_points(points: Tensor) -> Tensor:
    figure = Figure(figsize=(5, 5), layout="constrained")
    axes = figure.add_subplot(aspect="equal")
    axes.scatter(points[:, 0], points[:, 1], s=5, color=_KINDS["generated"], linewidths=0)
    return render(figure)
