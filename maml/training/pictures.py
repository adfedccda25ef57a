"""Pictures of what adapting does. They use no pyplot, so no window opens and no global state changes.

``step_outputs`` holds the query outputs before adapting and after each inner step.
"""

import textwrap
from collections.abc import Sequence

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from torch import Tensor

from maml.data.episodes import Episodes

# TensorBoard shrinks a picture to a card 350 pixels wide, so all are laid out for that, at twice the pixels.
_WIDTH_INCHES, _DPI = 3.5, 200
FONT_SIZE = 8
_TITLE_COLUMNS = 56
_MOST_CLASSES = 5
_MOST_ROWS = 3
_QUERY_ROW_HEIGHT = 1.3  # An image and its caption.
_RIGHT, _WRONG = "#0072b2", "#d55e00"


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

    figure = card(0.64 * height + 0.6, f"{title}\nunder a query: its prediction before → after adapting")
    axes = figure.add_subplot()
    for column, label in enumerate(classes):
        axes.text(column + 0.5, 0, f"class {label}", ha="center", va="bottom", size=FONT_SIZE)
        for row, image in enumerate(support[support_labels == label][:support_rows]):
            _place(axes, image, column, row)
        for row, index in enumerate((query_labels == label).nonzero().flatten().tolist()[:query_rows]):
            top = support_rows + 0.2 + row * _QUERY_ROW_HEIGHT
            _place(axes, query[index], column, top)
            right = after[index] == label
            verdict = f"{before[index]}→{after[index]} {'✓' if right else '✗'}"
            color = _RIGHT if right else _WRONG
            axes.text(column + 0.5, top + 1, verdict, ha="center", va="top", color=color, size=FONT_SIZE)
    for name, middle in (("support", support_rows / 2), ("query", (support_rows + height) / 2)):
        axes.text(0, middle, name, rotation=90, ha="right", va="center", size=FONT_SIZE)
    axes.set(xlim=(0, len(classes)), ylim=(height, 0))
    axes.set_axis_off()
    return render(figure)


def draw_fits(episodes: Episodes, step_outputs: Sequence[Tensor], title: str) -> Tensor:
    """One panel a task: the true curve, the support points, and the fit before and after adapting."""
    rows = -(-len(episodes) // 2)
    figure = card(1.4 * rows + 0.8, title)
    panels = figure.subplots(rows, 2, sharex=True, sharey=True).flatten()
    steps = len(step_outputs) - 1
    for task, axes in enumerate(panels[: len(episodes)]):
        axes.tick_params(labelsize=FONT_SIZE)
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
    add_legend(figure, panels[0])
    return render(figure)


def card(height_inches: float, title: str) -> Figure:
    figure = Figure(figsize=(_WIDTH_INCHES, height_inches), dpi=_DPI, layout="constrained")
    lines = (textwrap.fill(line, _TITLE_COLUMNS) for line in title.splitlines())
    figure.suptitle("\n".join(lines), fontsize=FONT_SIZE, parse_math=False)
    return figure


def add_legend(figure: Figure, axes: Axes, marker_scale: float = 1) -> None:
    figure.legend(
        *axes.get_legend_handles_labels(),
        loc="outside lower center",
        ncols=3,
        frameon=False,
        fontsize=FONT_SIZE,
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
