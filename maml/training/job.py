"""All that the loop knows about the thing it trains."""

import math
from dataclasses import dataclass, field
from typing import Any, Protocol

from torch import Tensor

from maml.policy.policy import Policy
from maml.training.landscape import Landscape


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


class Job(Protocol):
    """Something to train. It owns its models, optimisers and data, and writes no file.

    Of several processes, all call ``prepare``, ``step``, ``validate`` and ``test`` together and get the same
    results. The other methods involve no other process, and every process holds the same state.
    """

    @property
    def policy(self) -> Policy:
        """The policy whose report the run keeps."""

    @property
    def description(self) -> str:
        """One line that says what is trained on what."""

    @property
    def unit(self) -> str:
        """What throughput counts, in the plural: "tasks"."""

    @property
    def units_per_step(self) -> int: ...

    @property
    def divergence_advice(self) -> str:
        """What to change when steps keep raising ``NonFinite``."""

    def prepare(self) -> str:
        """Check the job's fast paths before its first step, and say how that went. It moves no weight."""

    def step(self, step: int) -> dict[str, Tensor]:
        """Make update number ``step``, counted from 1.

        Returns detached scalars on their device. Raises ``NonFinite`` instead of making an update whose
        loss or gradient is not finite; earlier updates of the same step stay.
        Parts wrapped in ``maml.functional.profiling.phase(name)`` show by name in a profile.
        """

    def validate(self) -> Evaluation:
        """Score the current weights, on the same data each time, and change nothing."""

    def test(self) -> Evaluation:
        """Score the current weights on data that neither ``step`` nor ``validate`` sees."""

    def pictures(self) -> dict[str, Tensor]:
        """Named uint8 images of shape (3, height, width)."""

    def landscapes(self) -> list[Landscape]:
        """The losses that ``trainer.curvature_every`` follows, always on the same data. Changes nothing."""

    def state_dict(self) -> dict[str, Any]:
        """``model``, a state dict, and all else that later steps depend on: tensors and plain values."""

    def load_state_dict(self, state: dict[str, Any]) -> None: ...
