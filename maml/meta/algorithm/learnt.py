"""What an algorithm learns besides the model's own weights."""

from torch import Tensor, nn

from maml.errors import UserError
from maml.functional.per_step import PerStep
from maml.functional.weights import Tensors
from maml.meta.algorithm.adapting import Start
from maml.meta.algorithm.batch_norm import StepNorm, batch_norms
from maml.meta.algorithm.rates import Rate
from maml.meta.algorithm.recipes import Recipe
from maml.meta.algorithm.update_rules import UpdateRule, identity_factors


class MetaParameters(nn.Module):
    """Keyed by the model's own names, with slashes for dots. It starts out changing nothing."""

    def __init__(
        self,
        model: nn.Module,
        adapting: Tensors,
        recipe: Recipe,
        optimizer: UpdateRule | None = None,
        start: Start | None = None,
    ) -> None:
        super().__init__()
        self.optimizer, self.start = optimizer, start
        self.rates, self.curvature, self.norms = nn.ParameterDict(), nn.ModuleDict(), nn.ModuleDict()
        # The shapes that the rates and factors were made for. None if they fit any parameter.
        learns = recipe.learn_lr != "none" or recipe.learn_curvature
        self._shapes = {name: parameter.shape for name, parameter in adapting.items()} if learns else None
        for name, parameter in adapting.items():
            sizes = {"layer": (), "layer_step": (recipe.inner_steps,), "weight": parameter.shape}
            if recipe.learn_lr in sizes:
                self.rates[_key(name)] = nn.Parameter(
                    parameter.new_full(sizes[recipe.learn_lr], recipe.inner_lr)
                )
            if recipe.learn_curvature:
                self.curvature[_key(name)] = nn.ParameterList(identity_factors(parameter.detach()))
        statistics, affine = recipe.batch_norm == "running", recipe.norms_per_step
        for name, layer in batch_norms(model).items() if statistics or affine else ():
            like = next(layer.parameters(), next(iter(adapting.values())))
            self.norms[_key(name)] = StepNorm(
                layer, like, recipe.inner_steps, statistics=statistics, affine=affine
            )

    def check_covers(self, adapting: Tensors) -> None:
        for name, parameter in adapting.items():
            if self._shapes is not None and self._shapes.get(name) != parameter.shape:
                raise UserError(
                    f"The parameter {name} was unfrozen or replaced after the MetaLearner was built, so it "
                    "has no learnt rate or curvature. Build the learner again, or freeze after building it."
                )

    def rate(self, name: str, recipe: Recipe) -> Rate | PerStep:
        rate = self.rates.get(_key(name), recipe.inner_lr)
        return PerStep(rate) if recipe.learn_lr == "layer_step" else rate

    def factors(self, name: str) -> list[Tensor]:
        return list(self.curvature[_key(name)].parameters()) if _key(name) in self.curvature else []

    def norm(self, name: str) -> StepNorm | None:
        return getattr(self.norms, _key(name), None)


def _key(name: str) -> str:
    return "/" + name.replace(".", "/")
