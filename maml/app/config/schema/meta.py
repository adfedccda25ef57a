"""The config of a meta-learning run."""

import math
import re
from dataclasses import dataclass, field, fields, replace
from functools import partial
from typing import Annotated, Any, ClassVar

import torch
from torch import nn

from maml.app.config.model_fit import Fit, check_fit
from maml.app.config.schema.meta_data import DATA_VARIANTS, DataConfig, FewShotSetConfig, FolderConfig
from maml.app.config.schema.meta_model import MODEL_VARIANTS, CustomModelConfig, ModelConfig, PretrainedConfig
from maml.app.config.schema.optimizer import OPTIMIZERS
from maml.app.config.schema.run import Data, RunConfig, TrainerConfig, Variants
from maml.app.config.targets import check_target, instantiate, instantiate_function, named_targets
from maml.data.sampling.episodes import TaskSet
from maml.data.sampling.samples import SPLITS
from maml.data.sampling.training_episodes import with_transform
from maml.errors import UserError
from maml.functional.objective import Objective
from maml.functional.weights import Rebindable
from maml.meta.algorithm.head import DECLARED_LAST, find_head
from maml.meta.algorithm.recipes import RECIPES, Recipe
from maml.meta.engine.task_data import first_batches
from maml.meta.headless import NO_HEAD, gives_features
from maml.meta.meta_learner import MetaLearner
from maml.randomness import seeded
from maml.training.distributed.processes import ALONE, Processes
from maml.training.jobs.meta import MetaJob
from maml.training.jobs.task_scores import Scoring
from maml.validation import Range, Size

# To find the head, which might differ from task to task.
_TASKS_TRIED = 4
_named_metrics = partial(named_targets, listed=False)


@dataclass
class AlgorithmConfig(Recipe):
    _PREFIX: ClassVar[str] = "algorithm."

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self, CustomAlgorithmConfig):  # Its target may bring a `start`.
            self.check_adapts_by_itself()

    def build(self, model: nn.Module) -> MetaLearner:
        return MetaLearner(model, self)


@dataclass(kw_only=True)
class CustomAlgorithmConfig(AlgorithmConfig):
    """The target is called as ``MetaLearner`` is: with the model, the recipe, and its own arguments."""

    _target_: str
    arguments: Any

    def build(self, model: nn.Module) -> MetaLearner:
        recipe = Recipe(**{key.name: getattr(self, key.name) for key in fields(Recipe)})
        learner = instantiate("algorithm", {**self.arguments, "_target_": self._target_}, model, recipe)
        if not isinstance(learner, MetaLearner):
            raise UserError(
                f"algorithm._target_ must make a maml.MetaLearner, not a {type(learner).__name__}."
            )
        return learner


_SIZE = re.compile(r"((?:\d+\.?\d*|\.\d+)(?:e[+-]?\d+)?)\s*(?:([kmgt])(i?))?b?")


def read_bytes(key: str, value: object) -> float:
    """A number of bytes, or text such as ``2GB`` (powers of 1000) or ``512MiB`` (powers of 1024)."""
    if match := _SIZE.fullmatch(str(value).strip().lower()):
        number, prefix, binary = match.groups()
        size = float(number) * (1024 if binary else 1000) ** ("kmgt".index(prefix) + 1 if prefix else 0)
        if 1 <= size < math.inf:
            return size
    raise UserError(f"{key} must be a number of bytes, or a size such as 2GB or 512MiB, not {value!r}.")


@dataclass
class MetaTrainerConfig(TrainerConfig):
    tasks_per_step: Annotated[int, Size(1, 100_000)]
    validation_tasks: Annotated[int, Range(1, 1_000_000)]
    test_tasks: Annotated[int, Range(1, 1_000_000)]
    tasks_per_batch: Annotated[int, Size(1, 100_000)] | None = None
    memory_budget: Annotated[Any, read_bytes] | None = None
    score: str | None = None
    headline: Annotated[str, ("alone", "as_trained")] = "alone"


@dataclass
class MetaConfig(RunConfig):
    data: DataConfig
    model: ModelConfig
    algorithm: AlgorithmConfig
    trainer: MetaTrainerConfig
    loss: Annotated[Any, check_target] | None = field(default=None, kw_only=True)
    metrics: Annotated[Any, _named_metrics] = field(default=None, kw_only=True)

    def follow(self, checkpoint: dict[str, Any]) -> None:
        self.model.follow(checkpoint)
        if self.algorithm.head is None:
            self.algorithm.head = checkpoint.get("head", DECLARED_LAST)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.algorithm.head == NO_HEAD and not isinstance(self.model, CustomModelConfig):
            raise UserError(f"algorithm.head=none needs model=custom, as model={self.model.name} has a head.")
        if self._takes_models_size and not isinstance(self.model, PretrainedConfig):
            raise UserError(
                "data.size must be a number of pixels. Only model=pretrained has a size of its own."
            )

    @property
    def _takes_models_size(self) -> bool:
        return isinstance(self.data, FolderConfig | FewShotSetConfig) and self.data.size is None

    def load_data(self, seed: int | None = None) -> Data:
        if not (self._takes_models_size and isinstance(self.model, PretrainedConfig)):
            return super().load_data(seed)
        sized = replace(self.data, size=self.model.source.preprocessing.size)  # type: ignore[call-arg]
        return replace(self, data=sized).load_data(seed)

    def build(self, device: torch.device, processes: Processes = ALONE, data: Any = None) -> MetaJob:
        tasks: Any = data or self.load_data()
        return self.build_on(self.data.for_training(tasks), device, processes)

    def build_on(self, tasks: TaskSet, device: torch.device, processes: Processes = ALONE) -> MetaJob:
        if transform := self.data.input_transform():
            tasks = with_transform(tasks, transform, "data.transform", SPLITS)
        scoring, own_learner = self.build_scoring(device), isinstance(self.algorithm, CustomAlgorithmConfig)
        calls_freely = own_learner or isinstance(scoring.loss, Objective)
        fit: Fit = "nothing" if calls_freely else "outputs" if scoring.loss is None else "inputs"
        # Prototypes take features of any width.
        any_width = self.algorithm.prototypes and self.algorithm.head in (None, NO_HEAD)
        # Initialised on the CPU, so that a seed gives the same weights on every device.
        with seeded(device, self.seed, "model"):
            model = self.model.prepare(tasks, device, "inputs" if any_width and fit == "outputs" else fit)
            learner = self._with_head(model, tasks, scoring, device, fit).build(model)
        weights = list(learner.to(device).model.parameters())
        updater = self.optimizer.build(weights, self.trainer.steps)
        if learnt := [p for p in learner.parameters() if not any(p is weight for weight in weights)]:
            # Decay would pull the learnt rates and curvature to zero, where nothing adapts.
            updater.optimizer.add_param_group({"params": learnt, "weight_decay": 0.0})
        # A compiled step is recorded for each size of episode.
        varies = any(getattr(self.data, key, None) for key in ("min_ways", "min_shots"))
        own = (
            own_learner
            or self.loss
            or isinstance(self.model, CustomModelConfig | PretrainedConfig)
            or self.data.name == "custom"
        )
        budget = self.trainer.memory_budget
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
            compiler=self.trainer.compiler(built_in=not (own or varies)),
            ways=self.data.scored_ways,
            rate_ways=self.data.scored_ways,
            memory_budget=budget and read_bytes("trainer.memory_budget", budget),
            tasks_per_batch=self.trainer.tasks_per_batch,
            scoring=scoring,
            headline=self.trainer.headline,
        )

    def _with_head(
        self, model: nn.Module, tasks: TaskSet, scoring: Scoring, device: torch.device, fit: Fit
    ) -> AlgorithmConfig:
        """Learnt rates need the head before the first step. A user's learner may wrap the model."""
        algorithm = self.algorithm
        if (
            algorithm.head is not None
            or not algorithm.has_head
            or isinstance(algorithm, CustomAlgorithmConfig)
        ):
            return algorithm
        if not isinstance(self.model, CustomModelConfig):
            return replace(algorithm, head="head")
        drawn = tasks.train.sample(_TASKS_TRIED, torch.Generator()).to(device)
        loss = scoring.losses(tasks, tasks.outputs, tasks.outputs)[0]
        batches = partial(first_batches, drawn.support, loss, drawn.query, None)
        if algorithm.prototypes:
            classes = tasks.outputs if fit == "outputs" else None
            if gives_features(model, loss, batches(), classes):
                return replace(algorithm, head=NO_HEAD)
            check_fit(model, tasks, device, fit)
        return replace(algorithm, head=find_head(Rebindable(model), loss, batches()))

    def build_scoring(self, device: torch.device) -> Scoring:
        specs = _named_metrics("metrics", self.metrics)
        with seeded(device, self.seed, "scoring"):
            metrics = {key.removeprefix("metrics."): _on(device, key, spec) for key, spec in specs.items()}
            loss = None if self.loss is None else _on(device, "loss", self.loss)
        return Scoring(loss, metrics, self.trainer.score)


def _on(device: torch.device, key: str, spec: dict[str, Any]) -> Any:
    made = instantiate_function(key, spec)
    if isinstance(module := getattr(made, "fn", made), nn.Module):
        if key == "loss" and any(parameter.requires_grad for parameter in module.parameters()):
            raise UserError(
                "loss has trainable parameters, which no optimiser would move. Freeze them, or make the loss "
                "a part of the MetaLearner that algorithm._target_ names."
            )
        module.to(device)
    return made


META_VARIANTS: Variants = {
    "data": DATA_VARIANTS,
    "model": MODEL_VARIANTS,
    "algorithm": {**dict.fromkeys(RECIPES, AlgorithmConfig), "custom": CustomAlgorithmConfig},
    "optimizer": OPTIMIZERS,
}
