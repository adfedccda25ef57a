"""Which statistics batch norm uses for the queries, and MAML++'s statistics and scales per inner step.

A support set is always normalised by its own statistics. The layers' attributes are changed for the
length of one pass, so that a subclass's own `forward` still runs.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from maml.errors import UserError
from maml.functional.objective import Loss, Objective, evaluate
from maml.meta.passes import Passes
from maml.meta.support_statistics import RefusingBatchStatistics, SupportStatistics
from maml.torch_private import tensor_tables

BATCH_NORM_MODES = ("transductive", "support", "running")
_MOMENTUM = 0.1


def batch_norms(model: nn.Module) -> dict[str, Any]:
    # A library's own kinds often derive from the base of PyTorch's.
    base = next(kind for kind in nn.BatchNorm2d.__mro__[1:] if issubclass(nn.SyncBatchNorm, kind))
    return {name: module for name, module in model.named_modules() if isinstance(module, base)}


def check_visible(model: nn.Module, mode: str) -> None:
    for name, module in model.named_modules():
        if mode != "transductive" and "BatchNorm" in getattr(module, "original_name", ""):
            raise UserError(
                f"batch_norm={mode} cannot reach the scripted layer {name}. Use the plain module."
            )


class StepNorm(nn.Module):
    """One layer's tables, with a row for the initial weights and one after each inner step."""

    def __init__(self, layer: Any, like: Tensor, steps: int, *, statistics: bool, affine: bool) -> None:
        super().__init__()
        size = (steps + 1, layer.num_features)
        self.register_buffer("mean", like.new_zeros(size) if statistics else None)
        self.register_buffer("var", like.new_ones(size) if statistics else None)
        # Added to the layer's own, which therefore keep their meaning. A frozen one gets none.
        for name in ("weight", "bias"):
            own = getattr(layer, name)
            learnt = affine and own is not None and own.requires_grad
            self.register_parameter(name, nn.Parameter(like.new_zeros(size)) if learnt else None)

    def offsets(self, index: int) -> dict[str, Tensor]:
        """What is added to the layer's weight and bias after `index` inner steps."""
        return {
            key: _row(table, index) for key in ("weight", "bias") if (table := getattr(self, key)) is not None
        }

    def train(self, mode: bool = True) -> "StepNorm":
        """Stays in training mode, in which every task gets a copy of the statistics to write to."""
        return self


@dataclass(frozen=True)
class NormPasses(Passes):
    """For a `MetaLearner`, whose `model` is the one that the losses get."""

    mode: str = "transductive"
    #: Then dropout is off, and no statistic moves.
    evaluating: bool = False

    def support(self, loss_fn: Loss, index: int) -> Loss:
        def loss(learner: Any, batch: Any) -> tuple[Tensor, Any]:
            with self.layers(learner, index):
                return evaluate(learner.model, loss_fn, batch)

        return Objective(loss)

    def query(self, loss_fn: Loss, support_loss_fn: Loss, index: int) -> Loss:
        def loss(learner: Any, batch: Any) -> tuple[Tensor, Any]:
            support, query = batch if self.reads_support else (None, batch)
            with self.querying(learner, index, lambda: evaluate(learner.model, support_loss_fn, support)):
                return evaluate(learner.model, loss_fn, query)

        return Objective(loss)

    @contextmanager
    def querying(self, learner: Any, index: int, run_support: Callable[[], object]) -> Iterator[None]:
        from_tables = self.mode == "running" and self.evaluating
        with self.layers(learner, index, from_tables=from_tables):
            if self.reads_support:
                with SupportStatistics().after(run_support):
                    yield
            else:
                with RefusingBatchStatistics() if from_tables else nullcontext():
                    yield

    @contextmanager
    def layers(self, learner: Any, index: int, *, from_tables: bool = False) -> Iterator[None]:
        """The model's layers as a pass after `index` inner steps needs them."""
        with ExitStack() as stack:

            def swap(table: dict[str, Any], **values: Any) -> None:
                stack.callback(table.update, {key: table[key] for key in values})
                table.update(values)

            for module in learner.model.modules() if self.evaluating else ():
                stack.callback(setattr, module, "training", module.training)
                module.training = False
            for name, layer in batch_norms(learner.model).items():
                own, tables = vars(layer), learner.learnt.norm(name)
                swap(
                    own,
                    training=not from_tables,
                    track_running_stats=layer.training and layer.track_running_stats,
                )
                if tables is None:
                    continue
                parameters, buffers = tensor_tables(layer)
                for key, offset in tables.offsets(index).items():
                    swap(parameters, **{key: getattr(layer, key) + offset})
                if self.mode == "running" and (from_tables or not self.evaluating):
                    swap(own, track_running_stats=True, momentum=_MOMENTUM)
                    mean, var = _row(tables.mean, index), _row(tables.var, index)
                    swap(buffers, running_mean=mean, running_var=var, num_batches_tracked=None)
            yield


def _row(table: Tensor, index: int) -> Tensor:
    """A test may take more steps than training did."""
    return table[min(index, len(table) - 1)]
