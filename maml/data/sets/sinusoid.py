"""The regression problem of Finn et al. (2017): fit y = A sin(x - phase) from a few points."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from maml.data.sampling.episodes import Episodes, TaskSet
from maml.validation import check_count

AMPLITUDES = (0.1, 5.0)
PHASES = (0.0, math.pi)
INPUTS = (-5.0, 5.0)


@dataclass(frozen=True)
class SinusoidSampler:
    """Draws one curve for each task. Inputs and targets have shape (tasks, points, 1)."""

    shots: int
    queries: int

    def __post_init__(self) -> None:
        check_count("shots", self.shots)
        check_count("queries", self.queries)

    def sample(self, tasks: int, generator: torch.Generator, grid: Tensor | None = None) -> Episodes:
        check_count("tasks", tasks)

        def uniform(bounds: tuple[float, float], points: int) -> Tensor:
            values = torch.empty(tasks, points, 1, dtype=torch.float32, device="cpu")
            return values.uniform_(*bounds, generator=generator)

        amplitude, phase = uniform(AMPLITUDES, 1), uniform(PHASES, 1)
        support = uniform(INPUTS, self.shots)
        query = uniform(INPUTS, self.queries) if grid is None else grid[:, None].repeat(tasks, 1, 1)
        return Episodes(
            (support, amplitude * torch.sin(support - phase)), (query, amplitude * torch.sin(query - phase))
        )

    def sample_curves(self, tasks: int, generator: torch.Generator, points: int = 200) -> Episodes:
        """The tasks that `sample` would draw, with an even grid over [-5, 5] as the query, for plots."""
        check_count("points", points, least=2)
        grid = torch.linspace(*INPUTS, points, dtype=torch.float32, device="cpu")
        return self.sample(tasks, generator, grid)


def load_sinusoid(*, shots: int, queries: int) -> TaskSet:
    """Make the generated (synthetic) regression tasks of Finn et al. (2017): y = A sin(x - phase).

    A is uniform from 0.1 to 5, the phase from 0 to pi, and x from -5 to 5. Inputs and targets have the shape
    (tasks, points, 1). For plots, the sampler's `sample_curves(tasks, generator, points=200)` gives the same
    tasks as `sample`, with an even grid as the query.

    Args:
        shots, queries: The numbers of support points and of query points in a task.

    Returns:
        A `TaskSet`. Curves never repeat, so one sampler serves all three splits.

    Example:
        >>> import torch
        >>> from maml.data import load_sinusoid
        >>> tasks = load_sinusoid(shots=10, queries=5)
        >>> x, y = tasks.train.sample(25, torch.Generator().manual_seed(0)).support
        >>> x.shape, bool(y.abs().max() <= 5)
        (torch.Size([25, 10, 1]), True)
    """
    sampler = SinusoidSampler(shots, queries)
    return TaskSet("sinusoid", sampler, sampler, sampler, (1,), 1, classification=False, synthetic=True)
