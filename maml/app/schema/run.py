"""What the config of every run has."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field

import torch

from maml.app.checks import check_range
from maml.app.schema.optimizer import OptimizerConfig
from maml.app.schema.policy import PolicyConfig
from maml.choices import check_choice
from maml.training.job import Job
from maml.training.loop import Schedule
from maml.training.precision import PRECISIONS
from maml.training.processes import ALONE, Processes

# By section, then by the value of its ``name``.
Variants = dict[str, dict[str, type]]


@dataclass
class TrainerConfig(Schedule):
    profile: bool
    curvature_every: int = field(default=0, kw_only=True)
    process_timeout: float = field(default=600.0, kw_only=True)

    def __post_init__(self) -> None:
        check_range("trainer", 0, steps=self.steps, curvature_every=self.curvature_every)
        check_range("trainer", 1, log_every=self.log_every, validate_every=self.validate_every)
        check_range("trainer", 1, checkpoint_every=self.checkpoint_every, skip_limit=self.skip_limit)
        check_range("trainer", 1, process_timeout=self.process_timeout)


@dataclass
class RunConfig(ABC):
    task: str
    seed: int
    device: str
    deterministic: bool
    precision: str
    optimizer: OptimizerConfig
    trainer: TrainerConfig
    policy: PolicyConfig

    def __post_init__(self) -> None:
        check_choice("precision", self.precision, PRECISIONS)

    @abstractmethod
    def build(self, device: torch.device, processes: Processes = ALONE) -> Job: ...
