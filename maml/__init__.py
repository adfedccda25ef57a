"""Right, fast gradients of gradients for unmodified PyTorch models."""

import importlib as _importlib
import typing as _typing

from maml.curvature.hessian import ConvergenceWarning, GaussNewton, Hessian
from maml.curvature.hvp import hvp
from maml.diagnosis.check import check
from maml.errors import KernelError, PolicyWarning, UserError
from maml.functional.objective import Objective
from maml.gan.penalty import gradient_penalty
from maml.meta.adapt import adapt
from maml.meta.inner_optimizer import InnerOptimizer
from maml.meta.meta_learner import MetaLearner
from maml.meta.tasks import meta_backward, meta_evaluate
from maml.policy.pins import Pin
from maml.policy.policy import Policy

if _typing.TYPE_CHECKING:
    from maml.app.composing import compose_config
    from maml.app.runs import train
    from maml.app.trained_run import load_run

__all__ = [
    "ConvergenceWarning",
    "GaussNewton",
    "Hessian",
    "InnerOptimizer",
    "KernelError",
    "MetaLearner",
    "Objective",
    "Pin",
    "Policy",
    "PolicyWarning",
    "UserError",
    "adapt",
    "check",
    "compose_config",
    "gradient_penalty",
    "hvp",
    "load_run",
    "meta_backward",
    "meta_evaluate",
    "train",
]

# They need Hydra and more, which the rest of the library does without.
_LAZY = {"compose_config": "composing", "load_run": "trained_run", "train": "runs"}


def __getattr__(name: str) -> object:
    if name in _LAZY:
        return getattr(_importlib.import_module(f"maml.app.{_LAZY[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
