"""The config of a meta-learning run."""

from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

import torch
from torch import nn

from maml.app.config.schema.meta_data import DATA_VARIANTS, DataConfig
from maml.app.config.schema.meta_model import MODEL_VARIANTS, CustomModelConfig, ModelConfig
from maml.app.config.schema.optimizer import OPTIMIZERS
from maml.app.config.schema.run import RunConfig, TrainerConfig, Variants, read_bytes
from maml.data.sampling.episodes import TaskSet
from maml.meta.algorithm.recipes import RECIPES, Recipe
from maml.meta.meta_learner import MetaLearner
from maml.randomness import seeded
from maml.training.distributed.processes import ALONE, Processes
from maml.training.jobs.meta import MetaJob
from maml.validation import (
    Range,
    Size,
)


@dataclass
class AlgorithmConfig(Recipe):
    _PREFIX: ClassVar[str] = "algorithm."

    def build(self, model: nn.Module) -> MetaLearner:
        return MetaLearner(model, self)


@dataclass
class MetaTrainerConfig(TrainerConfig):
    tasks_per_step: Annotated[int, Size(1, 100_000)]
    validation_tasks: Annotated[int, Range(1, 1_000_000)]
    test_tasks: Annotated[int, Range(1, 1_000_000)]
    tasks_per_batch: Annotated[int, Size(1, 100_000)] | None = None
    # A number, or text with a unit.
    memory_budget: Any = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.budget_bytes()

    def budget_bytes(self) -> float | None:
        return None if self.memory_budget is None else read_bytes("trainer.memory_budget", self.memory_budget)


@dataclass
class MetaConfig(RunConfig):
    data: DataConfig
    model: ModelConfig
    algorithm: AlgorithmConfig
    trainer: MetaTrainerConfig

    def build(self, device: torch.device, processes: Processes = ALONE, data: Any = None) -> MetaJob:
        tasks: Any = data or self.load_data()
        return self.build_on(self.data.for_training(tasks), device, processes)

    def build_on(self, tasks: TaskSet, device: torch.device, processes: Processes = ALONE) -> MetaJob:
        # Initialised on the CPU, so that a seed gives the same weights on every device.
        with seeded(device, self.seed, "model"):
            model = self.model.prepare(tasks, device)
        learner = self.algorithm.build(model)
        updater = self.optimizer.build(model.parameters(), self.trainer.steps)
        if learnt := list(learner.learnt.parameters()):
            # Decay would pull the learnt rates and curvature to zero, where nothing adapts.
            updater.optimizer.add_param_group({"params": learnt, "weight_decay": 0.0})
        return MetaJob(
            learner=learner,
            updater=updater,
            tasks=tasks,
            policy=self.policy.build(deterministic=self.deterministic),
            device=device,
            seed=self.seed,
            tasks_per_step=self.trainer.tasks_per_step,
            validation_tasks=self.trainer.validation_tasks,
            test_tasks=self.trainer.test_tasks,
            precision=self.precision,
            processes=processes,
            compiler=self.trainer.compiler(built_in=not isinstance(self.model, CustomModelConfig)),
            ways=self.data.ways,
            rate_ways=self.data.ways,
            memory_budget=self.trainer.budget_bytes(),
            tasks_per_batch=self.trainer.tasks_per_batch,
        )


META_VARIANTS: Variants = {
    "data": DATA_VARIANTS,
    "model": MODEL_VARIANTS,
    "algorithm": dict.fromkeys(RECIPES, AlgorithmConfig),
    "optimizer": OPTIMIZERS,
}
