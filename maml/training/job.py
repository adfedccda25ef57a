"""All that the loop knows about the thing it trains, and what every such job shares."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor

from maml.compiling.compiled import Compiled
from maml.data.sampling.feeding import threads_for
from maml.policy.policy import Policy
from maml.training.distributed.processes import ALONE, Processes
from maml.training.landscape import Landscape
from maml.training.precision import computing_in
from maml.training.progress import say
from maml.training.updates import Checks

T = TypeVar("T")

# Recording and comparing cost as much as a few dozen steps save.
STEPS_FOR_A_GRAPH = 200
# Inductor takes about 10,000 times as long to compile an operator as it saves in one call of it.
STEPS_FOR_INDUCTOR = 20_000


def stack_metrics(history: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    """Each metric's values, from the updates that reported it."""
    names = dict.fromkeys(name for metrics in history for name in metrics)
    return {name: torch.stack([metrics[name] for metrics in history if name in metrics]) for name in names}


@dataclass(frozen=True)
class StepCompiler:
    enabled: bool = False
    inductor: bool = False

    @classmethod
    def choose(cls, setting: bool | str, steps: int, *, built_in: bool) -> "StepCompiler":
        """By `trainer.compile` and the whole run's length, so that a resumed run chooses as the first did."""
        if setting != "auto":
            return cls(bool(setting), inductor=True)
        return cls(built_in and steps >= STEPS_FOR_A_GRAPH, inductor=steps >= STEPS_FOR_INDUCTOR)


@dataclass(frozen=True)
class Evaluation:
    """The outcome of a validation or a test."""

    metrics: dict[str, float]
    #: Higher is better. The validation with the highest score picks ``best.pt``.
    score: float
    #: One line for a person.
    summary: str
    #: What a reader needs in order to compare the metrics with others. It goes into ``result.json``.
    conditions: dict[str, str | int] = field(default_factory=dict)
    #: The metrics that TensorBoard shows of a test, where each is a chart of one dot. None means all.
    headline: tuple[str, ...] | None = None
    #: Values whose distribution TensorBoard shows, of a validation.
    histograms: dict[str, Tensor] = field(default_factory=dict)
    #: Why the metrics are not to be trusted, and what to change.
    warning: str = ""
    #: More lines for a person, such as what a method without training reaches.
    details: str = ""
    #: The accuracy of each task, or else its loss, by which runs on the same tasks are compared.
    task_scores: tuple[float, ...] = ()

    def as_test_report(self, step: int | None) -> str:
        """Lines for a person, on the weights of ``step``."""
        conditions = ", ".join(f"{name}: {value}" for name, value in self.conditions.items())
        warning = f"\nWarning: {self.warning}" if self.warning else ""
        details = "".join(f"\n  {line}" for line in (conditions, self.details) if line)
        return f"Test {self.summary}, with the weights of step {step}{details}{warning}"

    def as_test_result(self) -> dict[str, float | int | str | None]:
        """This evaluation's entries of ``result.json``, which has no NaN."""
        metrics = {
            f"test/{name}": value if math.isfinite(value) else None for name, value in self.metrics.items()
        }
        return {**metrics, **self.conditions}


@dataclass(kw_only=True)
class Job(ABC):
    """Something to train. It owns its models, optimisers and data, and writes no file.

    Of several processes, all call ``prepare``, ``launch``, ``validate`` and ``test`` together and get the
    same results. The other methods involve no other process, and every process holds the same state.
    """

    policy: Policy
    device: torch.device
    seed: int
    precision: str = "fp32"
    processes: Processes = ALONE
    compiler: StepCompiler = field(default_factory=StepCompiler)

    #: What throughput counts, in the plural: "tasks".
    unit: ClassVar[str]
    #: What to change when steps keep raising ``NonFinite``.
    divergence_advice: ClassVar[str]
    #: Whether the weights are also validated before the first step, and may be the best.
    start_competes: ClassVar[bool] = False

    @property
    @abstractmethod
    def description(self) -> str:
        """One line that says what is trained on what."""

    @property
    @abstractmethod
    def units_per_step(self) -> int: ...

    def prepare(self) -> str:
        """Check the job's fast paths before its first step, and say how that went. It moves no weight."""
        return ""

    @property
    def numbers_drawn(self) -> int:
        """About how many numbers the host makes for one batch."""
        return 0

    @abstractmethod
    def launch(self, step: int) -> tuple[dict[str, Tensor], Checks]:
        """Make update number ``step``, counted from 1, without waiting for a GPU.

        Returns detached scalars on their device. An update whose loss or gradient is not finite is left
        out; earlier updates of the same step stay. Either this raises ``NonFinite`` for it, or the checks do.
        Parts wrapped in ``maml.functional.profiling.phase(name)`` show by name in a profile.
        """

    def step(self, step: int) -> dict[str, Tensor]:
        """Launch a step, and wait to learn whether it was finite."""
        metrics, checks = self.launch(step)
        checks.settle()
        return metrics

    @abstractmethod
    def validate(self) -> Evaluation:
        """Score the current weights, on the same data each time, and change nothing."""

    @abstractmethod
    def test(self) -> Evaluation:
        """Score the current weights on data that neither a step nor ``validate`` sees."""

    @abstractmethod
    def pictures(self) -> dict[str, Tensor]:
        """Named uint8 images of shape (3, height, width)."""

    @abstractmethod
    def landscapes(self) -> list[Landscape]:
        """The losses that ``trainer.curvature_every`` follows, always on the same data. Changes nothing."""

    @abstractmethod
    def state_dict(self) -> dict[str, Any]:
        """``model``, a state dict, and all else that later steps depend on: tensors and plain values."""

    @abstractmethod
    def load_state_dict(self, state: dict[str, Any]) -> None: ...

    @contextmanager
    def computing(self) -> Iterator[None]:
        """Goes around the job's models and losses. Sampling stays outside, so that the data is the same."""
        with computing_in(self.precision, self.device), self.policy:
            yield

    def feeding(self) -> AbstractContextManager[None]:
        """Goes around many steps. Beside a GPU only sampling uses PyTorch's threads, and idle ones spin."""
        return threads_for(self.numbers_drawn) if self.device.type == "cuda" else nullcontext()

    def compiled(self, function: Callable[..., T], name: str, *, whole: bool = False) -> Callable[..., T]:
        """``function``, compiled if the run calls for that. It is the ``whole`` step, or an update's passes.

        Several processes all-reduce between the passes and the optimiser, and a replay cannot. So one
        process compiles the whole step, and several compile only the passes.
        """
        if not self.compiler.enabled or whole != (self.processes.count == 1):
            return function
        return self._replayed(function, name, inductor=self.compiler.inductor)

    def compiled_validation(self, function: Callable[..., T]) -> Callable[..., T]:
        """``function``, compiled if it is likely to be called often enough. That is never so for Inductor."""
        pays = self.compiler.enabled and (self.device.type == "cuda" or self.compiler.inductor)
        return self._replayed(function, "validation", inductor=False) if pays else function

    def _replayed(self, function: Callable[..., T], name: str, *, inductor: bool) -> Callable[..., T]:
        compiled = Compiled(function, inductor=inductor, cuda_graph=True, name=name, say=say)
        policy = self.policy

        def under_policy(*args: Any) -> Any:
            with policy:
                return compiled(*args)

        return under_policy
