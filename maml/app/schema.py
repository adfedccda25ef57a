"""The type and range of every config key, and what each section builds. The values are in ``configs/``.

A section with variants is told apart by its ``name``, never by an import path, so a stored config can
only ever build what is listed in ``VARIANTS``.
"""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from torch import nn, optim

from maml.app.checks import check_choice, check_range, read_bytes, suggest
from maml.data.episodes import TaskSet
from maml.data.glyphs import load_glyphs
from maml.data.omniglot import load_omniglot
from maml.data.sinusoid import load_sinusoid
from maml.errors import PolicyWarning, UserError
from maml.models import MLP, Conv4
from maml.policy.pins import Pin
from maml.policy.plan import UnusablePlan, read
from maml.policy.policy import ROUTES, Policy, adopt_plan
from maml.training.loop import Schedule
from maml.training.meta_job import Algorithm
from maml.training.precision import PRECISIONS


@dataclass
class DataConfig(ABC):
    name: str
    root: str | None
    ways: int
    shots: int
    queries: int

    def __post_init__(self) -> None:
        check_range("data", 1, shots=self.shots, queries=self.queries)
        self._check_ways()

    def _check_ways(self) -> None:
        check_range("data", 2, ways=self.ways)

    @abstractmethod
    def load(self) -> TaskSet: ...


@dataclass
class GlyphsConfig(DataConfig):
    def load(self) -> TaskSet:
        return load_glyphs(ways=self.ways, shots=self.shots, queries=self.queries)


@dataclass
class OmniglotConfig(DataConfig):
    rotate: bool

    def load(self) -> TaskSet:
        root = None if self.root is None else Path(self.root).expanduser()
        return load_omniglot(root, ways=self.ways, shots=self.shots, queries=self.queries, rotate=self.rotate)


@dataclass
class SinusoidConfig(DataConfig):
    def _check_ways(self) -> None:
        if self.ways != 1:
            raise UserError("data.ways must be 1 for sinusoid, which has no classes. Set data.shots instead.")

    def load(self) -> TaskSet:
        return load_sinusoid(shots=self.shots, queries=self.queries)


@dataclass
class ModelConfig(ABC):
    name: str

    @abstractmethod
    def build(self, tasks: TaskSet) -> nn.Module: ...


@dataclass
class Conv4Config(ModelConfig):
    filters: int
    downsample: str
    head: str

    def __post_init__(self) -> None:
        check_range("model", 1, filters=self.filters)
        check_choice("model.downsample", self.downsample, ("stride", "pool"))
        check_choice("model.head", self.head, ("flatten", "mean"))

    def build(self, tasks: TaskSet) -> nn.Module:
        if len(tasks.input_shape) != 3:
            raise UserError(f"Conv4 takes images, and {tasks.label} has none. Use model=mlp.")
        options: dict[str, Any] = {"downsample": self.downsample, "head": self.head}
        return Conv4(tasks.input_shape, tasks.outputs, filters=self.filters, **options)


@dataclass
class MLPConfig(ModelConfig):
    hidden: list[int]

    def __post_init__(self) -> None:
        for width in self.hidden:
            check_range("model", 1, hidden=width)

    def build(self, tasks: TaskSet) -> nn.Module:
        return MLP(tasks.input_shape, tasks.outputs, hidden=tuple(self.hidden))


@dataclass
class AlgorithmConfig(Algorithm):
    def __post_init__(self) -> None:
        check_range("algorithm", 0, inner_lr=self.inner_lr)
        check_range("algorithm", 1, inner_steps=self.inner_steps, test_inner_steps=self.test_inner_steps)


@dataclass
class OptimizerConfig(ABC):
    name: str
    lr: float
    weight_decay: float

    def __post_init__(self) -> None:
        check_range("optimizer", 0, lr=self.lr, weight_decay=self.weight_decay)

    @abstractmethod
    def build(self, parameters: Iterable[nn.Parameter]) -> optim.Optimizer: ...


@dataclass
class AdamConfig(OptimizerConfig):
    beta1: float
    beta2: float
    eps: float

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("optimizer", 0, 1, beta1=self.beta1, beta2=self.beta2)
        check_range("optimizer", 0, eps=self.eps)

    def build(self, parameters: Iterable[nn.Parameter]) -> optim.Optimizer:
        adam = optim.AdamW if self.name == "adamw" else optim.Adam
        return adam(parameters, self.lr, (self.beta1, self.beta2), self.eps, self.weight_decay, foreach=True)


@dataclass
class SGDConfig(OptimizerConfig):
    momentum: float

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("optimizer", 0, 1, momentum=self.momentum)

    def build(self, parameters: Iterable[nn.Parameter]) -> optim.Optimizer:
        return optim.SGD(parameters, self.lr, self.momentum, weight_decay=self.weight_decay, foreach=True)


@dataclass
class TrainerConfig(Schedule):
    tasks_per_step: int
    validation_tasks: int
    test_tasks: int
    tasks_per_batch: int | None = None
    # A number, or text with a unit.
    memory_budget: Any = None
    profile: bool = False

    def __post_init__(self) -> None:
        counts = {name: value for name, value in vars(self).items() if value is not None}
        check_range("trainer", 0, steps=counts.pop("steps"))
        check_range(
            "trainer", 1, **{n: v for n, v in counts.items() if n not in ("memory_budget", "profile")}
        )
        self.budget_bytes()

    def budget_bytes(self) -> float | None:
        return None if self.memory_budget is None else read_bytes("trainer.memory_budget", self.memory_budget)


@dataclass
class PolicyConfig:
    route: str
    # Checked by hand: OmegaConf's complaints about a list's items do not say which item.
    pins: Any = field(default_factory=list)
    plan: str | None = None

    def __post_init__(self) -> None:
        check_choice("policy.route", self.route, ROUTES)
        if self._pins() and self.route == "stock":
            raise UserError("policy.route=stock intercepts nothing, so policy.pins must be empty.")

    def build(self, *, deterministic: bool) -> Policy:
        policy = Policy(self.route, pins=self._pins(), deterministic=deterministic)
        if self.plan is not None:
            try:
                if self.route != "auto":
                    raise UnusablePlan(f"policy.route={self.route} leaves nothing to choose")
                adopt_plan(policy, read(Path(self.plan).expanduser()), self.plan)
            except UnusablePlan as reason:
                warnings.warn(f"Ignoring the kernel plan {self.plan}: {reason}.", PolicyWarning, stacklevel=2)
        return policy

    def _pins(self) -> list[Pin]:
        if not isinstance(self.pins, list) or not all(isinstance(pin, dict) for pin in self.pins):
            raise UserError(
                "policy.pins must be a list such as [{route: native, direction: weight_gradient}], "
                f"not {self.pins!r}."
            )
        return [_pin(f"policy.pins[{index}]", values) for index, values in enumerate(self.pins)]


def _pin(key: str, values: dict[Any, Any]) -> Pin:
    names = [known.name for known in fields(Pin)]
    for name in values:
        if name not in names:
            raise UserError(f"{key} has no field {name}. {suggest(str(name), names)}")
    if "route" not in values:
        raise UserError(f"{key} needs a route, as in {{route: native}}.")
    try:
        return Pin(**values)
    except UserError as error:
        spelling = " A config writes sizes as [null, 3, 256, 256]." if "None" in str(error) else ""
        raise UserError(f"{key}: {error}{spelling}") from error


@dataclass
class TrainConfig:
    task: str
    seed: int
    device: str
    deterministic: bool
    data: DataConfig
    model: ModelConfig
    algorithm: AlgorithmConfig
    optimizer: OptimizerConfig
    trainer: TrainerConfig
    policy: PolicyConfig
    precision: str = "fp32"

    def __post_init__(self) -> None:
        check_choice("precision", self.precision, PRECISIONS)


VARIANTS: dict[str, dict[str, type]] = {
    "data": {"glyphs": GlyphsConfig, "omniglot": OmniglotConfig, "sinusoid": SinusoidConfig},
    "model": {"conv4": Conv4Config, "mlp": MLPConfig},
    "algorithm": {"maml": AlgorithmConfig, "fomaml": AlgorithmConfig},
    "optimizer": {"adam": AdamConfig, "adamw": AdamConfig, "sgd": SGDConfig},
}
