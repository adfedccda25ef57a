"""The private attributes of modules and optimisers."""

import sys
from collections.abc import Callable, Iterable
from traceback import walk_stack
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize

from maml.torch_private.self_tests import answering, closed_over, leaf, private, refusing


def _swaps_tensors() -> bool:
    module, tensor = nn.Module(), leaf()
    module.weight, module.mean = nn.Parameter(leaf()), nn.Buffer(leaf())
    parameters, buffers = tensor_tables(module)
    parameters["weight"] = buffers["mean"] = tensor
    return module.weight is module.mean is next(module.parameters()) is next(module.buffers()) is tensor


@private(_swaps_tensors, refusing("give a module other weights"))
def tensor_tables(module: nn.Module) -> tuple[Any, Any]:
    """The tables of the module's own parameters and buffers."""
    return module._parameters, module._buffers


def _walks_modules() -> bool:
    shared = nn.Sequential(nn.Tanh())
    model = nn.Sequential(nn.Sequential(shared, nn.Tanh()), shared, nn.Tanh())
    model.add_module("absent", None)
    return list(named_modules(model).items()) == list(model.named_modules())


@private(_walks_modules, lambda model: dict(model.named_modules()))
def named_modules(model: nn.Module) -> dict[str, nn.Module]:
    """`dict(model.named_modules())`, without a generator for each module to pass through."""
    found: dict[str, nn.Module] = {}
    waiting: list[tuple[str, Any]] = [("", model)]
    seen, stock = {id(None)}, nn.Module.named_modules
    while waiting:
        name, module = waiting.pop()
        if id(module) not in seen:
            if type(module).named_modules is not stock:
                return dict(model.named_modules())
            seen.add(id(module))
            found[name] = module
            if children := module._modules:
                prefix = name and f"{name}."
                waiting += [(prefix + key, child) for key, child in children.items()][::-1]
    return found


def _forgets_parametrized() -> bool:
    module = nn.Module()
    module.weight = nn.Parameter(leaf())
    parametrize.register_parametrization(module, "weight", nn.Tanh())
    with parametrize.cached():
        first = module.weight
        forget_parametrized(())
        return module.weight is not first


def _refuse_parametrized(modules: Iterable[nn.Module]) -> None:
    if any(map(parametrize.is_parametrized, modules)):
        refusing("keep parametrize.cached() from serving old weights", "Remove the parametrizations. ")()


@private(_forgets_parametrized, _refuse_parametrized)
def forget_parametrized(modules: Iterable[nn.Module]) -> None:
    """Empty the cache of `parametrize.cached()`. Fallback: refuse if any of `modules` could be in it."""
    parametrize._cache.clear()


def _finds_functional_calls() -> bool:
    module = nn.Module()
    module.forward = functionally_called
    return torch.func.functional_call(module, {}, ()) == [module]


@private(_finds_functional_calls, refusing("follow functional_call into a checkpoint"))
def functionally_called() -> list[Any]:
    """The module of each `functional_call` that is running."""
    return _running(torch.nn.utils.stateless._functional_call, "module")


def _finds_flattening() -> bool:
    class Spy(list[Any]):
        def __len__(self) -> int:
            found.append(rnn_being_flattened())
            return 0

    found: list[Any] = []
    with torch.device("meta"):  # So that no random number is drawn.
        module = nn.GRU(1, 1)
    (key,) = (key for key, value in rnn_lists(module).items() if value[0] is module.weight_ih_l0)
    vars(module)[key] = Spy()
    module.flatten_parameters()
    return found == [module]


@private(_finds_flattening, answering(None))
def rnn_being_flattened() -> Any:
    """The module whose `flatten_parameters` is running. Fallback: None, and the method runs unchanged."""
    return next(iter(_running(nn.RNNBase.flatten_parameters, "self")), None)


def rnn_lists(module: nn.Module) -> dict[str, list[Any]]:
    """Copies of the lists in which an RNN keeps its weights, and which it changes in place."""
    attributes = vars(module).items() if isinstance(module, nn.RNNBase) else ()
    return {key: value.copy() for key, value in attributes if type(value) is list}


def _running(function: Any, argument: str) -> list[Any]:
    """The value of `argument` in each call of `function` that is running, innermost first."""
    frames = (frame for frame, _ in walk_stack(sys._getframe()))
    return [frame.f_locals.get(argument) for frame in frames if frame.f_code is function.__code__]


def higher_weights(module: nn.Module) -> list[list[Any]]:
    """The lists from which a module of `higher` refills its parameters at each call. Fallback: no lists."""
    patched: Any = module
    box = closed_over(type(module).forward, "params_box") if hasattr(type(module), "_wrapped_name") else None
    return [] if box is None else [box, patched.root._fast_params]


def is_sharded(module: nn.Module) -> bool:
    """Whether FSDP swaps the module's parameters, also for a recomputation. Fallback: no."""
    return "_is_fsdp_managed_module" in vars(module)


def uncompiled_attributes(module: nn.Module) -> dict[str, Any]:
    """Instance attributes with which a compiled module runs eagerly. Fallback: an empty dict."""
    attributes = vars(module)
    if attributes.get("_compiled_call_impl") is not None:
        return {"_compiled_call_impl": None}
    if "dynamo_ctx" in attributes and "_orig_mod" in attributes["_modules"]:
        return {"forward": attributes["_modules"]["_orig_mod"].__call__}
    return {}


def _replaces_calls() -> bool:
    module = nn.Module()
    module.register_forward_pre_hook(lambda *_: 1 / 0)
    vars(module).update(replacing_attributes(lambda: module))
    return module() is module


@private(_replaces_calls, refusing("hand a meta-gradient to DistributedDataParallel", "Do without it. "))
def replacing_attributes(function: Callable[..., Any]) -> dict[str, Any]:
    """Instance attributes with which calling a module calls `function`, and none of its hooks."""
    return {"_compiled_call_impl": function}


def _skips_updates() -> bool:
    weight = leaf()
    weight.grad, optimizer = torch.ones_like(weight), torch.optim.SGD([weight], 1, fused=True)
    vars(optimizer).update(skipping_attributes(weight.new_ones(())))
    optimizer.step()
    return bool((weight == 1).all())


@private(_skips_updates, refusing("have a fused optimiser skip a step"))
def skipping_attributes(failed: torch.Tensor) -> dict[str, Any]:
    """Instance attributes with which a fused optimiser skips its step if `failed` is 1."""
    return {"found_inf": failed}
