"""Generated handwriting: a stand-in for Omniglot's format that needs no download.

A character is a few pen strokes, each a chain of lines and arcs. A drawing of it repeats those
movements inexactly, in a hand with its own slant, size and pen.

Axes: C characters, D drawings, S strokes, A arcs of a stroke, P points of a stroke. A position is a
complex number.
"""

import functools

import numpy as np
import torch
from numpy.random import RandomState

from maml.data.io.images import ImageFormat
from maml.data.sampling.class_splits import EpisodePlan
from maml.data.sampling.classes import check_episode_fits
from maml.data.sampling.episodes import TaskSet

CHARACTERS = {"train": range(800), "validation": range(800, 900), "test": range(900, 1100)}
DRAWINGS = 20
SIZE = 28

_STROKES = 4
_ARCS = 3
_POINTS_PER_ARC = 28


def load_glyphs(*, ways: int, shots: int, queries: int) -> TaskSet:
    """Make few-shot tasks from generated (synthetic) handwriting in Omniglot's format, with no download.

    Every call gives the same 1,100 characters, with 20 drawings of each. A character is two to four pen
    strokes made of lines and arcs. Each drawing varies the strokes, and the tilt, slant, size, position and
    pen width of the whole. Each class of each task is turned by a random multiple of 90 degrees.

    Args:
        ways: The number of classes in a task.
        shots, queries: The numbers of support examples and of query examples for each class.

    Returns:
        A `TaskSet` of 28x28 images in which ink is 1, with 800 training, 100 validation and 200 test classes.

    Example:
        >>> import torch
        >>> from maml.data import load_glyphs
        >>> tasks = load_glyphs(ways=5, shots=1, queries=3)
        >>> images, labels = tasks.train.sample(32, torch.Generator().manual_seed(0)).query
        >>> images.shape, labels.shape
        (torch.Size([32, 15, 1, 28, 28]), torch.Size([32, 15]))
    """
    plan = EpisodePlan(ways=ways, shots=shots, queries=queries, rotate=True)
    check_episode_fits(plan, "validation split of glyphs", len(CHARACTERS["validation"]), DRAWINGS)
    splits = {
        split: {str(number): range(number * DRAWINGS, (number + 1) * DRAWINGS) for number in numbers}
        for split, numbers in CHARACTERS.items()
    }
    images, ink = torch.from_numpy(_all_glyphs()).flatten(0, 1), ImageFormat(SIZE, 1, invert=True)
    return plan.tasks("glyphs", images, splits, synthetic=True, image_format=ink)


@functools.cache
def _all_glyphs() -> np.ndarray:
    # NumPy promises that RandomState's stream never changes, and makes no such promise for Generator.
    random = RandomState(0)
    # Small batches keep the scratch arrays in the processor's cache.
    return np.concatenate([draw_glyphs(20, random) for _ in range(CHARACTERS["test"].stop // 20)])


def draw_glyphs(characters: int, random: RandomState) -> np.ndarray:
    """Invent characters and draw each: bytes of shape (characters, 20, 1, 28, 28), with ink high."""
    strokes_CDSP = _place_on_page(_write(characters, random), random)
    images = _ink(strokes_CDSP.reshape(characters * DRAWINGS, _STROKES, -1), random)
    return images.reshape(characters, DRAWINGS, 1, SIZE, SIZE)


def _write(characters: int, random: RandomState) -> np.ndarray:
    """Pen positions (C, D, S, P). A stroke that the character does not use has no length."""
    per_arc, per_stroke = (characters, 1, _STROKES, _ARCS), (characters, 1, _STROKES, 1)
    strokes = random.choice([2, 3, 4], (characters, 1, 1, 1), p=[0.5, 0.4, 0.1])
    arcs = random.choice([1, 2, 3], per_stroke, p=[0.7, 0.25, 0.05])
    arcs[:, :, 0] = random.choice([2, 3], (characters, 1, 1))
    used = (np.arange(_STROKES)[:, None] < strokes) & (np.arange(_ARCS) < arcs)

    # In quarter turns. Like real scripts, these favour straight lines, right angles and half circles.
    bend = random.choice([0, 1, 2, 3.5], per_arc, p=[0.55, 0.15, 0.24, 0.06]) * random.choice(
        [-1, 1], per_arc
    )
    corner = random.choice([0, 1, 1.5], per_arc, p=[0.35, 0.55, 0.1]) * random.choice([-1, 1], per_arc)
    corner[..., :1] = random.randint(4, size=per_stroke) + random.choice([0, 0.5], per_stroke, p=[0.8, 0.2])
    length = used * random.uniform(0.6, 1.1, per_arc) * (1 + 0.25 * np.abs(bend))

    per_drawn_arc = (characters, DRAWINGS, _STROKES, _ARCS)
    bend = bend + random.normal(0, 0.2, per_drawn_arc)
    length = length * np.exp(random.normal(0, 0.15, per_drawn_arc))
    # A writer sees the page and corrects for slips, so an error in one arc does not turn the next.
    heading = np.cumsum(corner + bend.mean(1, keepdims=True), -1) - bend.mean(1, keepdims=True) / 2
    heading = heading + random.normal(0, 0.08, per_drawn_arc)

    along = np.linspace(-0.5, 0.5, _POINTS_PER_ARC)
    angles = ((heading[..., None] + bend[..., None] * along) * np.pi / 2).astype(np.float32)
    steps = (np.cos(angles) + 1j * np.sin(angles)) * (length[..., None] / _POINTS_PER_ARC).astype(np.float32)
    pen = steps.reshape(characters, DRAWINGS, _STROKES, -1).cumsum(-1)

    # Each later stroke starts on an earlier one, crosses it, or stands a little apart.
    each = np.arange(characters)
    last = arcs[:, 0, :, 0] * _POINTS_PER_ARC - 1
    for stroke in range(1, _STROKES):
        earlier = random.randint(stroke, size=characters)
        there = (random.choice([0, 0.3, 0.5, 0.7, 1], characters) * last[each, earlier]).astype(int)
        here = (random.choice([0, 0.5], characters, p=[0.6, 0.4]) * last[:, stroke]).astype(int)
        apart = 0.4 * (random.rand(characters) < 0.3) * np.exp(2j * np.pi * random.rand(characters))
        gap = (apart[:, None] + _scatter(0.05, (characters, DRAWINGS), random)) * used[:, :, stroke, 0]
        pen[:, :, stroke] += (pen[each, :, earlier, there] - pen[each, :, stroke, here] + gap)[..., None]
    return pen


def _place_on_page(pen_CDSP: np.ndarray, random: RandomState) -> np.ndarray:
    """Give each drawing its own tilt, slant, size and place, in pixels."""
    per_drawing = (*pen_CDSP.shape[:2], 1, 1)
    # z -> a z + b conj(z) is the general linear map: a turns, b stretches and shears.
    turn = np.exp(1j * random.normal(0, 0.12, per_drawing)).astype(np.complex64)
    pen = turn * pen_CDSP + _scatter(0.07, per_drawing, random) * pen_CDSP.conj()

    low, high = (
        extreme(pen.real, (2, 3), keepdims=True) + 1j * extreme(pen.imag, (2, 3), keepdims=True)
        for extreme in (np.min, np.max)
    )
    extent = np.maximum((high - low).real, (high - low).imag)
    scale = random.uniform(15, 22, per_drawing).astype(np.float32) / extent
    centre = (SIZE - 1) / 2 * (1 + 1j) + _scatter(1.2, per_drawing, random)
    return (pen - (low + high) / 2) * scale + centre


def _ink(pen: np.ndarray, random: RandomState) -> np.ndarray:
    """Render (drawings, S, P) positions: each step leaves ink in proportion to its length."""
    drawings = len(pen)
    lengths = np.abs(np.diff(pen))
    moved = lengths > 0
    drawing = moved.nonzero()[0]
    points = ((pen[..., 1:] + pen[..., :-1]) / 2)[moved]
    amount = lengths[moved] * random.uniform(1.1, 1.7, drawings)[drawing]

    # Sharing a step's ink among its four nearest pixels gives smooth edges.
    x, y = (np.clip(axis, 0, SIZE - 1.001) for axis in (points.real, points.imag))
    pixel = (drawing * SIZE + y.astype(int)) * SIZE + x.astype(int)
    right, down = x - np.floor(x), y - np.floor(y)
    pixels = np.concatenate([pixel, pixel + 1, pixel + SIZE, pixel + SIZE + 1])
    shares = np.stack([(1 - right) * (1 - down), right * (1 - down), (1 - right) * down, right * down])
    page = np.bincount(pixels, (shares * amount).ravel(), drawings * SIZE * SIZE)
    return (255 * page.clip(max=1)).astype(np.uint8)


def _scatter(deviation: float, shape: tuple[int, ...], random: RandomState) -> np.ndarray:
    return (random.normal(0, deviation, shape) + 1j * random.normal(0, deviation, shape)).astype(np.complex64)
