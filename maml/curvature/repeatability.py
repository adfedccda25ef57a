"""Refuse a loss whose matrix changes from one product to the next, and name the cause."""

from collections.abc import Callable
from math import isclose, sqrt
from typing import Any

from torch import Tensor, nn

from maml.curvature.basis import norm
from maml.curvature.batched_loss import BatchedLoss
from maml.curvature.survey import Survey, survey
from maml.errors import UserError
from maml.observing import describe_layer, observing, running_modules
from maml.policy.policy import Policy, scratch_copy
from maml.randomness import RandomState, foreign_streams

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
_ROUNDINGS_IN_A_LOSS = 16
_NO_NOISE = "Call model.eval() to turn dropout off. Put other noise in the batch, or seed it inside the loss."


def repeatable_survey(batched: BatchedLoss, probe: Callable[[float], Tensor]) -> Survey:
    """`probe(samples)` reads the batches anew, and gives the product with one fixed vector.

    Two forward passes raise the suspicion, and two products decide: a loss can move by rounding alone, and
    one near its starting value hardly moves under dropout.
    """
    with batched.borrowed_streams():
        foreign = RandomState(foreign_streams())
        first = survey(batched)
        if not first.sizes:
            raise UserError("There are no batches, or none with a sample in it.")
        second = survey(batched)
        require_same_count(first.samples, second.samples)
        drew = foreign.has_moved() or first.drew or second.drew
        scale = first.mean([abs(loss) for loss in first.losses])
        gap = abs(first.mean(first.losses) - second.mean(second.losses))
        coupled = sorted(first.checksums) != sorted(second.checksums) and _batch_norms(batched.model.model)
        if drew or coupled or gap > _ROUNDINGS_IN_A_LOSS * batched.rounding * scale:
            # A policy that is still choosing kernels would round the two differently.
            with scratch_copy(Policy.current()):
                one, other = probe(first.samples), probe(first.samples)
                size, difference = max(norm(one), norm(other)), norm(one - other)
                if difference > sqrt(batched.rounding) * size:
                    raise UserError(
                        f"The loss does not repeat: two products with one vector differ by "
                        f"{100 * difference / size:.2g}%. {_cause(batched, first, second)}"
                    )
    return first


def require_same_count(expected: float, found: float) -> None:
    if not isclose(expected, found, rel_tol=1e-9):
        raise UserError(
            f"The batches do not repeat: they held {expected:.0f} samples, and then {found:.0f}. Every "
            "product reads them again, so pass a list or a DataLoader that gives the same samples each time."
        )


def _cause(batched: BatchedLoss, first: Survey, second: Survey) -> str:
    for batch in batched.batches.source:
        if batched.batches.size(batch):
            foreign = RandomState(foreign_streams())
            if layers := _drawing_layers(batched, batch):
                return f"Random numbers are drawn in {_some(layers)}. {_NO_NOISE}"
            if foreign.has_moved():
                return (
                    "The model or the loss draws random numbers from Python or NumPy. "
                    "Draw them once, and put them in the batch."
                )
    if first.drew:
        return f"Random numbers are drawn in scripted or native code of the model or the loss. {_NO_NOISE}"
    fix = "Pass list(loader) to fix one draw of the batches"
    if (sum(first.checksums) - sum(second.checksums)) % 2**64:
        return (
            "The loader gives other samples on each pass, as with random augmentation, or with shuffling and "
            f"drop_last. {fix}."
        )
    if sorted(first.checksums) != sorted(second.checksums):
        if layers := _batch_norms(batched.model.model):
            return (
                f"The loader shuffles, and batch norm in {_some(layers)} uses batch statistics. "
                f"{fix}, or set shuffle=False."
            )
        return (
            "The loader shuffles, and the loss depends on which samples share a batch, as it does with batch "
            f"statistics, class weights or ignored targets. {fix}, or set shuffle=False."
        )
    return (
        "Look in the model, the loss and the loader for a random generator of their own, "
        "or for state that changes with each call."
    )


def _drawing_layers(batched: BatchedLoss, batch: Any) -> list[str]:
    """Whatever is running each time that one of PyTorch's generators moves."""
    layers, state = list[str](), RandomState(batched.streams)

    def mark(*call: Any) -> None:
        nonlocal state
        state = RandomState(batched.streams)

    def notice(func: Any, args: Any, kwargs: dict[str, Any]) -> None:
        if state.has_moved() or kwargs.get("generator") is not None:
            layers.append(_running(batched.model.model, getattr(func, "__name__", "a function")))

    with observing(mark, after=notice):
        batched.loss(batch)
    return layers


def _running(model: nn.Module, function: str) -> str:
    names = {id(module): name for name, module in model.named_modules()}
    layer = next((module for module in running_modules() if id(module) in names), None)
    if layer is None:
        return f"a call of {function}() in the loss"
    described = describe_layer(names[id(layer)], layer)
    return described if "Dropout" in type(layer).__name__ else f"a call of {function}() in {described}"


def _batch_norms(model: nn.Module) -> list[str]:
    return [
        describe_layer(name, layer)
        for name, layer in model.named_modules()
        if isinstance(layer, _BATCH_NORMS) and (layer.training or layer.running_mean is None)
    ]


def _some(layers: list[str]) -> str:
    layers = list(dict.fromkeys(layers))
    return " and ".join(layers[:2] + ([f"{len(layers) - 2} more"] if layers[2:] else []))
