"""What an algorithm learns besides the model's own weights."""

from collections.abc import Callable

from torch import Tensor, nn

from maml.errors import UserError
from maml.functional.weights import Tensors
from maml.meta.algorithm.adapting import Start
from maml.meta.algorithm.batch_norm import StepNorm, batch_norms, scripted_norms
from maml.meta.algorithm.rates import Rate
from maml.meta.algorithm.recipes import Recipe
from maml.meta.algorithm.update_rules import InnerOptimizer, UpdateRule, identity_factors
from maml.state.edits import Edit, T, eval_edits, with_edits


class MetaParameters(nn.Module):
    """Learnt rates, curvature and per-step norms, by the model's own names with slashes for dots."""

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
        # What the passes put before the model's own names, if they add a head to it.
        self.prefix = ""
        for key, value in vars(optimizer).items() if isinstance(optimizer, InnerOptimizer) else ():
            if isinstance(value, nn.Parameter):
                self.register_parameter(key, value)
            elif isinstance(value, Tensor) and value.requires_grad:
                raise UserError(
                    f"A MetaLearner keeps its optimizer, so a learnt {key} must be an nn.Parameter."
                )
        self.rates, self.curvature, self.norms = nn.ParameterDict(), nn.ModuleDict(), nn.ModuleDict()
        # The shapes that the rates and factors were made for. None if they fit any parameter.
        learns = recipe.learn_lr != "none" or recipe.learn_curvature
        self.shapes = {name: parameter.shape for name, parameter in adapting.items()} if learns else None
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
            like = next(layer.parameters(), next(iter(adapting.values() or model.parameters())))
            self.norms[_key(name)] = StepNorm(
                layer, like, recipe.inner_steps, statistics=statistics, affine=affine
            )

    def using(self, fn: Callable[[], T], *, evaluating: bool = False) -> T:
        """Call `fn` with the modes set for the layers in `optimizer` and `start`, if those are modules.

        Their batch norms use the batch's statistics and keep none, and an evaluation has no dropout.
        """
        edits: list[Edit] = []
        for part in (part for part in (self.optimizer, self.start) if isinstance(part, nn.Module)):
            if evaluating:
                scripted = scripted_norms(part)
                edits += eval_edits(layer for name, layer in part.named_modules() if name not in scripted)
            for layer in batch_norms(part).values():
                edits += [(vars(layer), "training", True), (vars(layer), "track_running_stats", False)]
        return with_edits(edits, fn)

    def check_covers(self, adapting: Tensors) -> None:
        for name, parameter in adapting.items():
            if self.shapes is not None and self.shapes.get(name) != parameter.shape:
                raise UserError(
                    f"The parameter {name} was unfrozen or replaced after the MetaLearner was built, so it "
                    "has no learnt rate or curvature. Build the learner again, or freeze after building it."
                )

    def rate(self, name: str, default: float) -> Rate:
        return self.rates.get(_key(name), default)  # type: ignore[no-any-return]

    def factors(self, name: str) -> list[Tensor]:
        return list(self.curvature[_key(name)].parameters()) if _key(name) in self.curvature else []

    def norm(self, name: str) -> StepNorm | None:
        return getattr(self.norms, _key(name.removeprefix(self.prefix)), None)


def _key(name: str) -> str:
    return "/" + name.replace(".", "/")
