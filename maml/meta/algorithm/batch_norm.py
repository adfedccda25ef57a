"""Which statistics batch norm uses for the queries, and MAML++'s statistics and scales per inner step.

Unless the mode is frozen, a support set is normalised by its own statistics. The layers' attributes are
changed for the length of a pass, so that a subclass's own `forward` still runs.
"""

import operator
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from maml.errors import PolicyWarning, UserError
from maml.functional.functions import with_bound_edits
from maml.functional.objective import Loss, Objective, evaluate
from maml.meta.algorithm.batch_norm_calls import OnBatchStatistics, by_batch_statistics
from maml.ops.norm.batch_norm import normalize_by
from maml.ops.norm.channelwise import other_axes, wide_dtype
from maml.policy import recomputation
from maml.state.edits import Edit, T, eval_edits
from maml.torch_private import Mode, tensor_tables


@dataclass(frozen=True)
class Passes:
    """What an algorithm may change about each pass through the model. These defaults change nothing."""

    #: Whether the batch of a query pass is the pair of the support set and the query set.
    reads_support: bool = False
    #: Buffers that keep the writes of every pass. The others keep only those of the first.
    per_step_buffers: tuple[str, ...] = ()

    def support(self, loss_fn: Loss, index: int) -> Loss:
        """The loss to run on the support set after `index` inner steps."""
        return loss_fn

    def query(self, loss_fn: Loss, support_loss_fn: Loss, index: int) -> Loss:
        return loss_fn


BATCH_NORM_MODES = ("transductive", "support", "running", "frozen")
_MOMENTUM = 0.1


def batch_norms(model: nn.Module) -> dict[str, Any]:
    # Other libraries' batch norms often derive from PyTorch's private base class, so look that up.
    base = next(kind for kind in nn.BatchNorm2d.__mro__[1:] if issubclass(nn.SyncBatchNorm, kind))
    return {name: module for name, module in model.named_modules() if isinstance(module, base)}


def has_statistics(layer: Any) -> bool:
    return layer.running_mean is not None and layer.running_var is not None


def batch_statistics(x: Tensor) -> tuple[Tensor, Tensor]:
    """Each channel's variance and mean, by which batch norm would normalise `x`."""
    return torch.var_mean(x.to(wide_dtype(x)), other_axes(x), correction=0)


def check_mode(model: nn.Module, mode: str, *, training: bool) -> None:
    """Refuse a mode that the model cannot have, and warn of one that overrides statistics meant to stay.

    A layer in eval mode counts as frozen only while the learner is `training`.
    """
    if mode != "transductive" and (scripted := scripted_norms(model)):
        raise UserError(
            f"batch_norm={mode} cannot reach the scripted layer {scripted[0]}. Use the plain module, or let "
            "the queries see one another: batch_norm=transductive, or in a run trainer.headline=as_trained."
        )
    layers = batch_norms(model)
    if mode == "frozen":
        if bare := [name for name, layer in layers.items() if not has_statistics(layer)]:
            raise UserError(
                f"batch_norm=frozen needs running statistics, and {bare[0]} keeps none. Use support."
            )
    elif frozen := [name for name, layer in layers.items() if _is_frozen(layer, training)]:
        warnings.warn(
            f"batch_norm={mode} overrides the running statistics of frozen layers, such as {frozen[0]}. "
            "That usually costs a pretrained model much accuracy. To keep them, use batch_norm=frozen.",
            PolicyWarning,
            stacklevel=3,
        )


def _is_frozen(layer: Any, training: bool) -> bool:
    learns = [parameter.requires_grad for parameter in layer.parameters()]
    return has_statistics(layer) and ((training and not layer.training) or (bool(learns) and not any(learns)))


def scripted_norms(model: nn.Module) -> list[str]:
    return [name for name, m in model.named_modules() if "BatchNorm" in getattr(m, "original_name", "")]


class StepNorm(nn.Module):
    """One BatchNorm's statistics and offsets, with a row before adapting and one after each inner step."""

    def __init__(self, layer: Any, like: Tensor, steps: int, *, statistics: bool, affine: bool) -> None:
        super().__init__()
        size = (steps + 1, layer.num_features)
        self.register_buffer("mean", like.new_zeros(size) if statistics else None)
        self.register_buffer("var", like.new_ones(size) if statistics else None)
        # Offsets to the layer's own weight and bias, which keep their meaning. A frozen one gets none.
        for name in ("weight", "bias"):
            own = getattr(layer, name)
            learnt = affine and own is not None and own.requires_grad
            self.register_parameter(name, nn.Parameter(like.new_zeros(size)) if learnt else None)

    def offsets(self, index: int) -> dict[str, Tensor]:
        """What is added to the layer's weight and bias after `index` inner steps."""
        return {
            key: _row(table, index) for key in ("weight", "bias") if (table := getattr(self, key)) is not None
        }

    def statistics(self, index: int) -> tuple[Tensor, Tensor]:
        """The running mean and variance after `index` inner steps."""
        return _row(self.mean, index), _row(self.var, index)  # type: ignore[arg-type]

    def train(self, mode: bool = True) -> "StepNorm":
        """Stays in training mode, in which every task gets a copy of the statistics to write to."""
        return self


@dataclass(frozen=True)
class NormPasses(Passes):
    """A `MetaLearner`'s passes. They set batch norm up for `mode`, and call the loss on `learner.model`."""

    mode: str = "transductive"
    #: Whether this is an evaluation, in which dropout is off and no running statistic moves.
    evaluating: bool = False
    #: If given, it gains True when the model normalises by a batch's statistics.
    seen: set[bool] | None = field(default=None, compare=False)

    def support(self, loss_fn: Loss, index: int) -> Loss:
        def loss(learner: Any, batch: Any) -> tuple[Tensor, Any]:
            return self.in_layers(learner, index, partial(evaluate, learner.model, loss_fn, batch))

        return Objective(loss)

    def query(self, loss_fn: Loss, support_loss_fn: Loss, index: int) -> Loss:
        def loss(learner: Any, batch: Any) -> tuple[Tensor, Any]:
            support, query = batch if self.reads_support else (None, batch)
            run_support = partial(evaluate, learner.model, support_loss_fn, support)
            return self.querying(learner, index, run_support, lambda: evaluate(learner.model, loss_fn, query))

        return Objective(loss)

    def querying(self, learner: Any, index: int, run_support: Callable[[], object], fn: Callable[[], T]) -> T:
        from_tables = self.mode == "running" and self.evaluating

        def run() -> T:
            if self.reads_support:
                with SupportStatistics().after(run_support):
                    return fn()
            if not (self.evaluating and self.mode in ("running", "frozen")):
                return fn()
            with OnBatchStatistics(learner.model, partial(_refuse_batch_statistics, self.mode)):
                return fn()

        return self.in_layers(learner, index, run, from_tables=from_tables)

    def in_layers(self, learner: Any, index: int, fn: Callable[[], T], *, from_tables: bool = False) -> T:
        """Call `fn` with the model's layers as a pass after `index` inner steps needs them."""
        modules = list(learner.model.modules())
        edits = eval_edits([module for module in modules if module.training]) if self.evaluating else []
        # A Function's backward pass does not get these, or it would move the statistics a second time.
        rows: list[Edit] = []
        for name, layer in batch_norms(learner.model).items():
            own, tables = vars(layer), learner.learnt.norm(name)
            tracks = layer.training and layer.track_running_stats and not self.evaluating
            edits.append((own, "training", not (from_tables or self.mode == "frozen")))
            edits.append((own, "track_running_stats", tracks))
            if tables is None:
                continue
            parameters, buffers = tensor_tables(layer)
            for key, offset in tables.offsets(index).items():
                edits.append((parameters, key, getattr(layer, key) + offset))
            if self.mode == "running" and (from_tables or not self.evaluating):
                edits += [(own, "track_running_stats", True), (own, "momentum", _MOMENTUM)]
                mean, var = tables.statistics(index)
                rows += [(buffers, "running_mean", mean), (buffers, "running_var", var)]
                rows.append((buffers, "num_batches_tracked", None))
        watch = self.seen is not None and OnBatchStatistics(learner.model, partial(self.seen.add, True))
        with watch or nullcontext():
            return with_bound_edits(modules, edits, rows, fn)


def _row(table: Tensor, index: int) -> Tensor:
    """The row for step `index`, or the last one, since an evaluation may take more steps than training."""
    return table[min(index, len(table) - 1)]


class SupportStatistics(Mode):
    """Normalises the queries by the statistics of the support set, which stay differentiable.

    Calls are matched by their order, so functional ones and layers that are used twice work too.
    """

    def __init__(self) -> None:
        super().__init__()
        self._statistics: list[tuple[Tensor, Tensor]] = []
        self._recording = True

    @contextmanager
    def after(self, run_support: Callable[[], object]) -> Iterator[None]:
        recomputation.enter(_refuse_checkpoint)
        try:
            with self:
                run_support()
                self._recording = False
                yield
        finally:
            recomputation.leave()
        if self._statistics:
            raise _other_layers()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        call = by_batch_statistics(func, args, kwargs)
        if call is None:
            return func(*args, **kwargs)
        x = call.input
        if self._recording:
            var, mean = batch_statistics(x)
            self._statistics.append((var, mean))
        elif self._statistics and len(self._statistics[0][0]) == x.shape[1]:
            var, mean = self._statistics.pop(0)
        else:
            raise _other_layers()
        return normalize_by(x, mean, var, call.weight, call.bias, call.eps)


def _refuse_batch_statistics(mode: str) -> None:
    raise UserError(
        f"batch_norm={mode} keeps statistics for BatchNorm layers, but the model also calls "
        "batch_norm itself, which would mix the queries. Use batch_norm=support."
    )


def _other_layers() -> UserError:
    return UserError("batch_norm=support needs the queries to pass the same norms as the support set.")


def _refuse_checkpoint(reentrant: Any) -> recomputation.Replay:
    if torch.is_grad_enabled():
        raise UserError(
            "batch_norm=support cannot be trained with activation checkpointing, whose second pass would "
            "use the queries' own statistics. Turn the checkpointing off."
        )
    return operator.call
