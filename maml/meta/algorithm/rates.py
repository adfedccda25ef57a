"""The inner rates in every form that a user may give them."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from maml.errors import UserError
from maml.functional.per_step import PerStep, check_covers, value_at
from maml.functional.weights import Rebindable, Tensors
from maml.trees import recordable, recording
from maml.validation import Range, nearest_name

Rate = float | Tensor
LearningRate = Rate | PerStep | Mapping[str, Rate | PerStep]
# By the name of each parameter that adapts. Several may share a `PerStep`, whose entries may be dicts.
Rates = dict[str, Rate | PerStep]


def read_rates(model: Rebindable, adapting: Tensors, lr: Any, steps: int) -> Rates:
    if type(lr) is float and Range().holds(lr):  # One check serves every parameter.
        return dict.fromkeys(adapting, lr)
    given = dict(lr.items()) if hasattr(lr, "items") else dict.fromkeys(adapting, lr)
    known = [name for name, _ in model.model.named_parameters(remove_duplicate=False)]
    for name in given:
        if name not in known:
            nearest = nearest_name(name, known)
            raise UserError(
                f"lr names {name!r}, which is not a parameter of the model. Did you mean {nearest!r}?"
            )
        check_covers(given[name], steps, "lr")
    _check_names(given, adapting)
    with recording():
        rates: Rates = {
            name: rate if isinstance(rate := given[name], PerStep) else _checked(recordable(rate), name, p)
            for name, p in adapting.items()
        }
    # A rate of 0 keeps a parameter out of the loop, so that tasks share it.
    return {name: rate for name, rate in rates.items() if not isinstance(rate, float) or rate != 0} or rates


def rates_at(rates: Rates, step: int, weights: Tensors, task_axes: int) -> dict[str, Rate]:
    """Each parameter's rate in `step`. A `PerStep` is evaluated once, however many parameters share it."""
    now: dict[str, Any] = dict(rates)
    entries = {
        rate: value_at(rate, step) for rate in {r: None for r in now.values() if isinstance(r, PerStep)}
    }
    for name, rate in rates.items() if entries else ():
        if isinstance(rate, PerStep):
            if hasattr(entry := entries[rate], "items"):
                _check_names(entry, {name: weights[name]})
                entry = entry[name]
            now[name] = _checked(entry, name, weights[name], task_axes)
    return now


def _check_names(lr: Any, adapting: Tensors) -> None:
    if missing := [name for name in adapting if name not in lr]:
        raise UserError(
            f"lr has no rate for {', '.join(missing)}. Give 0 for a parameter that should not adapt."
        )


def _checked(rate: Any, name: str, weight: Tensor, task_axes: int = 0) -> Rate:
    if isinstance(rate, Tensor):
        if rate.numel() == 1:
            return rate.reshape(()) if rate.ndim else rate
        shape = tuple(weight.shape[task_axes:])
        sizes = zip(reversed(rate.shape), reversed(shape), strict=False)
        if rate.ndim > len(shape) or any(ours not in (1, theirs) for ours, theirs in sizes):
            raise UserError(
                f"lr has shape {tuple(rate.shape)}, which does not fit {name} of shape {shape}. "
                "Pass a dict of rates by parameter name, or maml.PerStep(rates) for a rate per step."
            )
        return rate
    if not Range().holds(rate):
        per_step = " For a rate per step, pass maml.PerStep(rates)." * (callable(rate) or type(rate) is list)
        raise UserError(
            "lr must be a finite number, a tensor, or a dict of them by parameter name, "
            f"not {rate!r}.{per_step}"
        )
    return float(rate)
