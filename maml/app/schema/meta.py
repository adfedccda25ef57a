"""The config of a meta-learning run."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from maml.app.checks import check_positive, check_range, read_bytes
from maml.app.schema.meta_data import DATA_VARIANTS, DataConfig
from maml.app.schema.meta_model import MODEL_VARIANTS, ModelConfig
from maml.app.schema.optimizer import OPTIMIZERS
from maml.app.schema.run import RunConfig, TrainerConfig, Variants
from maml.choices import check_choice
from maml.data.episodes import TaskSet
from maml.errors import UserError
from maml.meta.inner_optimizer import INNER_OPTIMIZERS
from maml.meta.meta_learner import MetaLearner
from maml.meta.recipes import RECIPES, Recipe
from maml.training.meta_job import MetaJob
from maml.training.processes import ALONE, Processes
from maml.training.randomness import seeded


@dataclass
class AlgorithmConfig(Recipe):
    def __post_init__(self) -> None:
        # The inner optimiser checks these too, under names that are not the config's.
        check_choice("algorithm.inner_optimizer", self.inner_optimizer, INNER_OPTIMIZERS)
        check_range("algorithm", 0, 1, **self._pick("inner_momentum", "inner_beta1", "inner_beta2"))
        check_range("algorithm", 0, **self._pick("inner_lr", "inner_weight_decay", "proximal", "cg_damping"))
        check_positive("algorithm", **self._pick("inner_eps", "inner_clip_norm", "inner_clip_value"))
        try:
            super().__post_init__()
        except UserError as error:
            starts_with_key = str(error).split()[0] in vars(self)
            raise UserError(f"algorithm{'.' if starts_with_key else ': '}{error}") from None

    def _pick(self, *keys: str) -> dict[str, Any]:
        return {key: getattr(self, key) for key in keys}

    def build(self, model: nn.Module) -> MetaLearner:
        return MetaLearner(model, self)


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

    def build(self, device: torch.device, processes: Processes = ALONE) -> MetaJob:
        return self.build_on(self.data.load_for_training(), device, processes)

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
