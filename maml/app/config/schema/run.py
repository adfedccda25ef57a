"""What the config of every run has, with its ``policy`` section."""

import inspect
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Annotated, Any, TypeVar

import torch

from maml.app.config.arguments import as_path
from maml.app.config.schema.optimizer import OptimizerConfig
from maml.app.config.targets import instantiate, named_targets
from maml.data.sampling.episodes import TaskSet
from maml.data.sampling.samples import SampleSet
from maml.errors import PolicyWarning, UserError
from maml.policy.pins import Pin
from maml.policy.plan import UnusablePlan, read
from maml.policy.policy import ROUTES, Policy, adopt_plan, for_a_run
from maml.randomness import seeded
from maml.training.distributed.processes import ALONE, Processes
from maml.training.job import Job, StepCompiler
from maml.training.loop import Schedule
from maml.training.precision import PRECISIONS
from maml.training.storage.callbacks import Callbacks
from maml.validation import Range, check_fields, suggest

T = TypeVar("T")


@dataclass
class PolicyConfig:
    route: Annotated[str, ROUTES]
    # Checked by hand: OmegaConf's complaints about a list's items do not say which item.
    pins: Any = field(default_factory=list)
    plan: str | None = None

    def __post_init__(self) -> None:
        if self._pins() and self.route == "stock":
            raise UserError("policy.route=stock intercepts nothing, so policy.pins must be empty.")

    def build(self, *, deterministic: bool) -> Policy:
        policy = for_a_run(Policy(self.route, pins=self._pins(), deterministic=deterministic))
        if self.plan is not None:
            try:
                if self.route != "auto":
                    raise UnusablePlan(f"policy.route={self.route} leaves nothing to choose")
                adopt_plan(policy, read(as_path(self.plan)), self.plan)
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


# By section, then by the value of its ``name``.
Variants = dict[str, dict[str, type]]
Data = TaskSet | SampleSet


@dataclass
class TrainerConfig(Schedule):
    process_timeout: Annotated[float, Range(1, 10**9)] = field(default=600.0, kw_only=True)
    compile: Any = field(default="auto", kw_only=True)

    def __post_init__(self) -> None:
        if not (isinstance(self.compile, bool) or self.compile == "auto"):
            raise UserError(f"trainer.compile must be auto, true or false, not {self.compile!r}.")

    def compiler(self, *, built_in: bool) -> StepCompiler:
        return StepCompiler.choose(self.compile, self.steps, built_in=built_in)


@dataclass
class RunConfig(ABC):
    task: str
    seed: int
    device: str
    deterministic: bool
    precision: Annotated[str, PRECISIONS]
    optimizer: OptimizerConfig
    trainer: TrainerConfig
    policy: PolicyConfig
    accept_changed_data: bool = field(default=False, kw_only=True)
    callbacks: Annotated[Any, named_targets] = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        check_fields(self)
        for name, section in vars(self).items():
            if is_dataclass(section):
                check_fields(section, f"{name}.")

    def build_callbacks(self) -> Callbacks:
        specs = named_targets("callbacks", self.callbacks)
        return Callbacks({key: instantiate(key, spec) for key, spec in specs.items()})

    @abstractmethod
    def follow(self, checkpoint: dict[str, Any]) -> None:
        """For a job that will get this checkpoint's weights, and so needs no others."""

    def load_data(self, seed: int | None = None) -> Data:
        """``seed``, by default the config's own, is for a user's ``Dataset`` that draws as it is made."""
        with seeded(torch.device("cpu"), self.seed if seed is None else seed, "data"):
            return self.data.load()  # type: ignore[attr-defined,no-any-return]

    @abstractmethod
    def build(self, device: torch.device, processes: Processes = ALONE, data: Any = None) -> Job:
        """``data`` comes from ``load_data``, which is called if it is not given."""


def load_with(loader: Callable[..., T], section: Any, **given: Any) -> T:
    """Call a loader of `maml.data`. Each argument that is not ``given`` is the section's key of that name."""
    values = vars(section) | {"root": None if section.root is None else as_path(section.root)} | given
    if "ignore_columns" in values:  # A name, or a list of them.
        names = ignored if isinstance(ignored := values["ignore_columns"], list) else [ignored]
        values["ignore_columns"] = [str(name) for name in names if name is not None]
    return loader(**{name: values[name] for name in inspect.signature(loader).parameters})
