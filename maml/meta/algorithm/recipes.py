"""The algorithms of the MAML family, as settings of parts that combine."""

from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar

import torch
from torch import Tensor

from maml.errors import UserError
from maml.meta.algorithm.adapting import check_adapt
from maml.meta.algorithm.batch_norm import BATCH_NORM_MODES
from maml.meta.algorithm.update_rules import INNER_OPTIMIZERS, InnerOptimizer
from maml.torch_private import guard_value
from maml.validation import CountOrZero, Fraction, NonNegative, Positive, Range, Size, check_fields

# MAML++ never lets an earlier step's loss fall below this part of an equal share.
_LEAST_SHARE = 0.03


@dataclass
class Recipe:
    """An algorithm's settings, and the keys of a config's `algorithm` section. See docs/algorithms.md."""

    name: str = "maml"
    inner_lr: NonNegative = 0.4
    inner_steps: Annotated[int, Size(0, 100_000)] = 1
    test_inner_steps: Annotated[int, Size(0, 100_000)] = 3
    # Which parameters adapt: all, head, body, or patterns of their names.
    adapt: Any = "all"
    head: str | None = None
    adapt_norms: bool = True
    # The update rule.
    inner_optimizer: Annotated[str, INNER_OPTIMIZERS] = "sgd"
    inner_momentum: Fraction = 0.0
    inner_beta1: Fraction = 0.9
    inner_beta2: Fraction = 0.999
    inner_eps: Positive = 1e-8
    inner_weight_decay: NonNegative = 0.0
    inner_clip_norm: Positive | None = None
    inner_clip_value: Positive | None = None
    learn_lr: Annotated[str, ("none", "layer", "layer_step", "weight")] = "none"
    learn_curvature: bool = False
    proximal: NonNegative = 0.0
    # The loss over steps.
    multi_step_until: CountOrZero = 0
    # The meta-gradient.
    estimator: Annotated[str, ("unrolled", "reptile", "implicit")] = "unrolled"
    first_order: bool = False
    first_order_until: CountOrZero = 0
    cg_steps: Annotated[int, Range(1, 100_000)] = 5
    cg_damping: NonNegative = 0.0
    # Batch norm.
    batch_norm: Annotated[str, BATCH_NORM_MODES] = "transductive"
    norms_per_step: bool = False
    # Whether each task's head starts at its classes' mean features.
    prototypes: bool = False
    # Off by default: it cost accuracy in 500 steps of 8 tasks of task=omniglot.
    # Over seeds 0 to 2 and 600 test tasks, it lowered the loss from 1.92 to 1.43, and the accuracy
    # from 83.8 % to 82.5 %.
    learn_temperature: bool = False

    # What messages put before a field's name.
    _PREFIX: ClassVar[str] = ""

    def __post_init__(self) -> None:
        check_fields(self, self._PREFIX)
        check_adapt(f"{self._PREFIX}adapt", self.adapt)
        if conflict := self._conflict():
            raise UserError(self._PREFIX + conflict)

    def check_adapts_by_itself(self) -> None:
        """Refuse settings that would leave a task unused, if there is no `start` of the user's."""
        for key in ("inner_steps", "test_inner_steps"):
            if not (getattr(self, key) or self.prototypes):
                raise UserError(
                    f"{self._PREFIX}{key} must be at least 1, not 0: without prototypes or a start, "
                    "only steps adapt to a task."
                )

    def _conflict(self) -> str | None:
        """Why these settings do not go together, starting with the name of one."""
        if self.learn_temperature and not self.prototypes:
            return "learn_temperature needs prototypes, whose distances it divides."
        if self.learn_lr != "none" and not self.inner_steps:
            return "learn_lr needs inner_steps of at least 1."
        if self.inner_momentum and self.inner_optimizer != "sgd":
            return f"inner_momentum needs inner_optimizer=sgd: {self.inner_optimizer} has no momentum."
        if self.estimator == "implicit" and not self.proximal:
            return "proximal must be above 0 for estimator=implicit, or the initial weights have no effect."
        if self.estimator == "implicit" and self.inner_optimizer == "adamw" and self.inner_weight_decay:
            return (
                "inner_weight_decay needs inner_optimizer=sgd or adam with estimator=implicit: "
                "AdamW's decay leads to no minimum of a loss."
            )
        only_unrolled = {
            "learn_lr": self.learn_lr != "none",
            "learn_curvature": self.learn_curvature,
            "multi_step_until": self.multi_step_until,
            "first_order": self.first_order,
            "first_order_until": self.first_order_until,
            "norms_per_step": self.norms_per_step,
            "prototypes": self.prototypes,
        }
        for key, is_set in only_unrolled.items():
            if is_set and self.estimator != "unrolled":
                return f"{key} needs estimator=unrolled: {self.estimator} differentiates no inner step."
        return None

    @property
    def has_head(self) -> bool:
        """Whether the algorithm treats the head apart from the body."""
        return self.prototypes or self.adapt in ("head", "body")

    def optimizer(self) -> InnerOptimizer:
        return InnerOptimizer(
            self.inner_optimizer,
            self.inner_momentum,
            (self.inner_beta1, self.inner_beta2),
            self.inner_eps,
            self.inner_weight_decay,
            self.inner_clip_norm,
            self.inner_clip_value,
        )

    def earlier_weights(self, step: int | Tensor) -> tuple[float | Tensor, ...]:
        """The share of the query loss after each inner step but the last, in outer step `step`, from 1."""
        if not is_within(step, self.multi_step_until):
            return ()
        done = (torch.as_tensor(step, dtype=torch.float64, device="cpu") - 1) / self.multi_step_until
        share = (1 - done).clamp(min=_LEAST_SHARE) / self.inner_steps
        return (share if isinstance(step, Tensor) else share.item(),) * (self.inner_steps - 1)


def is_within(step: int | Tensor, last: int) -> bool:
    """Whether `step` is at most `last`. A compiled step is recorded again when the answer changes."""
    if not (last and isinstance(step, Tensor)):
        return bool(last and step <= last)
    return guard_value(step <= last) or not guard_value(step > last)


_MAML = Recipe()
_SETTINGS: dict[str, dict[str, object]] = {
    "maml": {},
    "fomaml": {"first_order": True, "inner_lr": 0.1, "inner_steps": 3},
    "reptile": {"estimator": "reptile", "inner_lr": 0.1, "inner_steps": 6, "test_inner_steps": 10},
    "anil": {"adapt": "head", "inner_steps": 5, "test_inner_steps": 10},
    "boil": {"adapt": "body", "inner_lr": 0.5},
    "meta_sgd": {"learn_lr": "weight", "test_inner_steps": 1},
    "meta_curvature": {"learn_curvature": True, "test_inner_steps": 1},
    "maml_pp": {
        "inner_lr": 0.1,
        "inner_steps": 3,
        "adapt_norms": False,
        "multi_step_until": 500,
        "first_order_until": 20,
        "batch_norm": "running",
        "norms_per_step": True,
        "learn_lr": "layer_step",
    },
    "imaml": {"estimator": "implicit", "proximal": 0.5, "inner_steps": 6, "test_inner_steps": 6},
    "protonet": {
        "prototypes": True,
        "adapt": "head",
        "inner_lr": 0.1,
        "inner_steps": 0,
        "test_inner_steps": 0,
    },
    "proto_maml": {"prototypes": True, "inner_lr": 0.01, "test_inner_steps": 1},
}
RECIPES = {name: replace(_MAML, name=name, **settings) for name, settings in _SETTINGS.items()}  # type: ignore[arg-type]
