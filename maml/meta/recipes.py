"""The algorithms of the MAML family, as settings of parts that combine."""

import math
from dataclasses import dataclass, replace
from numbers import Integral, Real

from maml.choices import check_choice
from maml.errors import UserError
from maml.meta.inner_optimizer import InnerOptimizer
from maml.meta.norm_modes import BATCH_NORM_MODES

_CHOICES = {
    "adapt": ("all", "head", "body"),
    "learn_lr": ("none", "layer", "layer_step", "weight"),
    "estimator": ("unrolled", "reptile", "implicit"),
    "batch_norm": BATCH_NORM_MODES,
}
# MAML++ never lets an earlier step's loss fall below this part of an equal share.
_LEAST_SHARE = 0.03


@dataclass
class Recipe:
    """See docs/algorithms.md. The fields are also the keys of a config's `algorithm` section."""

    name: str = "maml"
    inner_lr: float = 0.4
    inner_steps: int = 1
    test_inner_steps: int = 3
    # Which parameters adapt.
    adapt: str = "all"
    head: str | None = None
    adapt_norms: bool = True
    # The update rule.
    inner_optimizer: str = "sgd"
    inner_momentum: float = 0.0
    inner_beta1: float = 0.9
    inner_beta2: float = 0.999
    inner_eps: float = 1e-8
    inner_weight_decay: float = 0.0
    inner_clip_norm: float | None = None
    inner_clip_value: float | None = None
    learn_lr: str = "none"
    learn_curvature: bool = False
    proximal: float = 0.0
    # The loss over steps.
    multi_step_until: int = 0
    # The meta-gradient.
    estimator: str = "unrolled"
    first_order: bool = False
    first_order_until: int = 0
    cg_steps: int = 5
    cg_damping: float = 0.0
    # Batch norm.
    batch_norm: str = "transductive"
    norms_per_step: bool = False

    def __post_init__(self) -> None:
        for key, choices in _CHOICES.items():
            check_choice(key, getattr(self, key), choices)
        for key in ("inner_lr", "proximal", "cg_damping"):
            self._check_number(key, Real, 0)
        for key in ("inner_steps", "test_inner_steps", "cg_steps"):
            self._check_number(key, Integral, 1)
        for key in ("multi_step_until", "first_order_until"):
            self._check_number(key, Integral, 0)
        self.optimizer()
        if self.estimator == "implicit" and not self.proximal:
            raise UserError(
                "proximal must be above 0 for estimator=implicit, or the initial weights have no effect."
            )
        if self.estimator == "implicit" and self.inner_optimizer == "adamw" and self.inner_weight_decay:
            raise UserError(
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
        }
        for key, is_set in only_unrolled.items():
            if is_set and self.estimator != "unrolled":
                raise UserError(
                    f"{key} needs estimator=unrolled: {self.estimator} differentiates no inner step."
                )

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

    def earlier_weights(self, step: int) -> tuple[float, ...]:
        """The share of the query loss after each inner step but the last, in outer step `step`, from 1."""
        if step > self.multi_step_until:
            return ()
        share = max(1 - (step - 1) / self.multi_step_until, _LEAST_SHARE) / self.inner_steps
        return (share,) * (self.inner_steps - 1)

    def _check_number(self, key: str, kind: type, least: int) -> None:
        value = getattr(self, key)
        if isinstance(value, bool) or not isinstance(value, kind) or not least <= value < math.inf:  # type: ignore[operator]
            raise UserError(
                f"{key} must be a {'whole ' * (kind is Integral)}number of at least {least}, not {value!r}."
            )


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
}
RECIPES = {name: replace(_MAML, name=name, **settings) for name, settings in _SETTINGS.items()}  # type: ignore[arg-type]
