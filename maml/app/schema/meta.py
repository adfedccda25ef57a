"""The config of a meta-learning run."""

from dataclasses import dataclass
from typing import Any

import torch

from maml.app.checks import check_range, read_bytes
from maml.app.schema.meta_data import DATA_VARIANTS, DataConfig
from maml.app.schema.meta_model import MODEL_VARIANTS, ModelConfig
from maml.app.schema.optimizer import OPTIMIZERS
from maml.app.schema.run import RunConfig, TrainerConfig, Variants
from maml.training.meta_job import Algorithm, MetaJob
from maml.training.randomness import seeded


@dataclass
class AlgorithmConfig(Algorithm):
    def __post_init__(self) -> None:
        check_range("algorithm", 0, inner_lr=self.inner_lr)
        check_range("algorithm", 1, inner_steps=self.inner_steps, test_inner_steps=self.test_inner_steps)


@dataclass
class MetaTrainerConfig(TrainerConfig):
    tasks_per_step: int
    validation_tasks: int
    test_tasks: int
    tasks_per_batch: int | None = None
    # A number, or text with a unit.
    memory_budget: Any = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("trainer", 1, tasks_per_step=self.tasks_per_step, test_tasks=self.test_tasks)
        check_range("trainer", 1, validation_tasks=self.validation_tasks)
        if self.tasks_per_batch is not None:
            check_range("trainer", 1, tasks_per_batch=self.tasks_per_batch)
        self.budget_bytes()

    def budget_bytes(self) -> float | None:
        return None if self.memory_budget is None else read_bytes("trainer.memory_budget", self.memory_budget)


@dataclass
class MetaConfig(RunConfig):
    data: DataConfig
    model: ModelConfig
    algorithm: AlgorithmConfig
    trainer: MetaTrainerConfig

    def build(self, device: torch.device) -> MetaJob:
        tasks = self.data.load()
        # Initialised on the CPU, so that a seed gives the same weights on every device.
        with seeded(device, self.seed, "model"):
            model = self.model.prepare(tasks, device)
        return MetaJob(
            model=model,
            updater=self.optimizer.build(model.parameters(), self.trainer.steps),
            tasks=tasks,
            algorithm=self.algorithm,
            policy=self.policy.build(deterministic=self.deterministic),
            device=device,
            seed=self.seed,
            tasks_per_step=self.trainer.tasks_per_step,
            validation_tasks=self.trainer.validation_tasks,
            test_tasks=self.trainer.test_tasks,
            precision=self.precision,
            memory_budget=self.trainer.budget_bytes(),
            tasks_per_batch=self.trainer.tasks_per_batch,
        )


META_VARIANTS: Variants = {
    "data": DATA_VARIANTS,
    "model": MODEL_VARIANTS,
    "algorithm": {"maml": AlgorithmConfig, "fomaml": AlgorithmConfig},
    "optimizer": OPTIMIZERS,
}
