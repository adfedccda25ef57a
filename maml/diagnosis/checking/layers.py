"""Find the layers at fault: record what each was called with, then check each alone, from the top down."""

import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from maml.diagnosis.checking.differences import Subject, Verdict, compare
from maml.diagnosis.checking.float64 import Widening, run_repeatably
from maml.functional.python_state import without_trace
from maml.functional.weights import Rebindable
from maml.trees import split_tensors

MODEL = "the model"
# A recurrent cell may be called thousands of times.
_MOST_CALLS = 4
# Not one of the seeds that the directions are drawn from.
_SCORE_SEED = 100
# A parametrisation counts as part of its layer, and hooks inside a compiled module would be compiled too.
_OPAQUE = {"parametrizations", "_orig_mod"}


@dataclass
class Call:
    name: str
    module: nn.Module
    # Copies of the tensor arguments that need a gradient, and a function that builds `(args, kwargs)`
    # around such tensors.
    inputs: list[Tensor]
    arguments: Callable[[list[Tensor]], Any]
    children: list["Call"] = field(default_factory=list)


def named_layers(model: nn.Module) -> dict[str, nn.Module]:
    return {name or MODEL: layer for name, layer in model.named_modules() if not _OPAQUE & {*name.split(".")}}


@contextmanager
def tracing(layers: dict[str, nn.Module]) -> Iterator[tuple[list[Call], dict[BaseException, str]]]:
    """Collects the outermost calls of one forward pass, and the innermost layer that each exception left."""
    calls: list[Call] = []
    raisers: dict[BaseException, str] = {}
    open_calls: list[Call] = []
    counts: Counter[str] = Counter()

    def enter(name: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        counts[name] += torch.is_grad_enabled()
        wanted = torch.is_grad_enabled() and counts[name] <= _MOST_CALLS
        call = Call(name, module, *_snapshot((args, kwargs) if wanted else ()))
        if wanted:
            (open_calls[-1].children if open_calls else calls).append(call)
        open_calls.append(call)

    def leave(name: str, *_: Any) -> None:
        if (error := sys.exception()) is not None:
            raisers.setdefault(error, name)
        if open_calls and open_calls[-1].name == name:
            open_calls.pop()

    with ExitStack() as hooks:
        for name, module in layers.items():
            # Through the base class, as a scripted module hides these methods.
            hooks.enter_context(
                nn.Module.register_forward_pre_hook(
                    module, partial(enter, name), prepend=True, with_kwargs=True
                )
            )
            hooks.enter_context(
                nn.Module.register_forward_hook(module, partial(leave, name), always_call=True)
            )
        yield calls, raisers


def at_fault(calls: list[Call], whole: Verdict) -> list[str]:
    """The innermost layers among `calls` and their children that fail alone."""
    names: list[str] = []
    for call in calls:
        verdict = _check_alone(call)
        if verdict is None or not verdict.ok:
            convicted = verdict is not None and verdict.status in ("wrong", "raises", whole.status)
            names += at_fault(call.children, whole) or ([call.name] if convicted else [])
    return list(dict.fromkeys(names))


def _snapshot(tree: Any) -> tuple[list[Tensor], Callable[[list[Tensor]], Any]]:
    """A tensor that was passed twice stays one: attention tells self-attention by that."""
    tensors, rebuild = split_tensors(tree)
    keys = [id(tensor) for tensor in tensors]
    varying = {id(tensor): tensor.detach().clone() for tensor in tensors if tensor.requires_grad}
    fixed = {id(tensor): tensor.clone() for tensor in tensors if not tensor.requires_grad}

    def arguments(inputs: list[Tensor]) -> Any:
        given = {key: tensor.clone() for key, tensor in fixed.items()} | dict(
            zip(varying, inputs, strict=True)
        )
        return rebuild([given[key] for key in keys])

    return list(varying.values()), arguments


def _check_alone(call: Call) -> Verdict | None:
    """None if the call cannot be repeated out of its context, or returns no tensor that we can find."""
    module = Rebindable(call.module)
    if not module.trainable and not call.inputs:
        return Verdict("ok")

    def outputs(inputs: list[Tensor]) -> list[Tensor]:
        args, kwargs = call.arguments(inputs)
        tensors, _ = split_tensors(without_trace((args, kwargs), partial(call.module, *args, **kwargs)))
        tensors = [torch.view_as_real(t.resolve_conj()) if t.is_complex() else t for t in tensors]
        return [torch.where(t.isfinite(), t, 0) for t in tensors if t.is_floating_point()]

    def rehearse() -> list[Tensor]:
        with Widening():
            return outputs([tensor.clone().requires_grad_().clone() for tensor in call.inputs])

    try:
        scales = [
            float(output.detach().abs().mean()) or 1.0 for output in run_repeatably(module, {}, rehearse)
        ]
    except Exception:
        return None

    def score(inputs: list[Tensor]) -> Tensor:
        # Curved, so that the gradient that reaches the layer varies as well, as it does in the model.
        generator = torch.Generator().manual_seed(_SCORE_SEED)
        terms = [
            (torch.randn(y.shape, generator=generator, device="cpu").to(y) * (y + y * y / scale)).sum().cpu()
            for y, scale in zip(outputs(inputs), scales, strict=True)
        ]
        return torch.stack(terms).sum()

    return compare(Subject(module, call.inputs, score)) if scales else None
