"""Right, fast gradients of gradients for unmodified PyTorch models."""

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
    "gradient_penalty",
    "hvp",
    "meta_backward",
    "meta_evaluate",
]
