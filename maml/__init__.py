"""Right, fast gradients of gradients for unmodified PyTorch models."""

import importlib as _importlib
import typing as _typing

from maml.compiling.compiled import compile
from maml.curvature.hessian import ConvergenceWarning, GaussNewton, Hessian
from maml.curvature.hvp import hvp
from maml.diagnosis.checking.check import check
from maml.errors import KernelError, PolicyWarning, UserError
from maml.functional.objective import Objective
from maml.functional.per_step import PerStep
from maml.gan.penalty import gradient_penalty
from maml.meta.adapt import adapt
from maml.meta.algorithm.update_rules import InnerOptimizer
from maml.meta.backward import meta_backward, meta_evaluate
from maml.meta.meta_learner import MetaLearner
from maml.policy.pins import Pin
from maml.policy.policy import Policy

if _typing.TYPE_CHECKING:
    from maml.app.config.composing import compose_config
    from maml.app.prediction.trained_run import load_run
    from maml.app.runs.start import train

__all__ = [
    "ConvergenceWarning",
    "GaussNewton",
    "Hessian",
    "InnerOptimizer",
    "KernelError",
    "MetaLearner",
    "Objective",
    "PerStep",
    "Pin",
    "Policy",
    "PolicyWarning",
    "UserError",
    "adapt",
    "check",
    "compile",
    "compose_config",
    "gradient_penalty",
    "hvp",
    "load_run",
    "meta_backward",
    "meta_evaluate",
    "train",
]

# They need Hydra and more, which the rest of the library does without.
_LAZY = {"compose_config": "config.composing", "load_run": "prediction.trained_run", "train": "runs.start"}


def __getattr__(name: str) -> object:
    if name in _LAZY:
        return getattr(_importlib.import_module(f"maml.app.{_LAZY[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
