"""Which layer produces a model's output: by its structure where that shows it, and else by a call."""

import logging
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from maml.errors import UserError
from maml.functional.objective import Loss, Objective, call, evaluate, has_side_effects, logits_of
from maml.functional.weights import Rebindable, layer_of
from maml.policy.policy import Policy, note, scratch_copy
from maml.randomness import RandomState, torch_streams
from maml.torch_private import nodes_behind, untraced
from maml.trees import map_tensors, tree_flatten

log = logging.getLogger(__name__)

# A node of the autograd graph.
_Node = Any


def layer_by_structure(model: nn.Module, within: str = "") -> str | None:
    """The layer that produces the output of the module `within`, if its structure shows that."""
    part = model.get_submodule(within)
    if not _is_layer(part):
        if type(part).forward is not nn.Sequential.forward:
            return None
        weighted = [child for child in part if _weights(child)]  # type: ignore[attr-defined]
        children = weighted or [child for child in part if list(child.parameters())]  # type: ignore[attr-defined]
        if not children:
            return None
        name = next(name for name, child in part.named_children() if child is children[-1])
        return layer_by_structure(model, f"{within}.{name}".lstrip("."))
    return within


def layer_by_trial(
    model: nn.Module,
    loss_fn: Loss,
    batches: Iterable[Any],
    within: str = "",
    around: Callable[[Callable[[], Any]], Any] = lambda fn: fn(),
) -> tuple[str, bool]:
    """The layer that produces the output of the module `within`, and whether every layer took part.

    A model that leaves some layer out may choose its head by its inputs, so then all `batches` are tried.
    Each trial call is made through `around`, which may set the model up for it.
    """
    kind, found, whole = type(model).__name__, set[str](), False
    if has_side_effects(loss_fn):
        raise ask_for_head(f"A loss with side effects allows no trial call to find the head of {kind}")
    with untraced(), torch.inference_mode(False), scratch_copy(Policy.current()):
        for batch in batches:
            layers, whole = around(partial(_trial, model, within, loss_fn, batch))
            found |= layers
            if whole:
                break
    found = {name for name in found if is_inside(name, "head")} or found
    if len(found) != 1:
        sources = " and ".join(map(repr, sorted(found))) or "no layer with weights"
        raise ask_for_head(f"The head of {kind} is not clear, as its output comes from {sources}")
    (name,) = found
    layer = model.get_submodule(name)
    if not _is_layer(layer) and len(_weights(layer)) == len(_weights(model)):
        own = [key for key, _ in layer.named_parameters(name, recurse=False)]
        raise ask_for_head(
            f"The output of {kind} comes from one of {own}, which are in no layer of their own"
        )
    return name, whole


def whole_head(layer: str) -> str:
    """The head that `layer` belongs to: the whole module called "head" if it is in one, or else itself."""
    return "head" if is_inside(layer, "head") else layer


def announce(model: nn.Module, head: str) -> None:
    log.info("The head of %s is %r.", type(model).__name__, head)
    note(f"head of {type(model).__name__}", f"is {head!r}")


def ask_for_head(reason: str) -> UserError:
    return UserError(
        f"{reason}. Name the layer as head=NAME of a MetaLearner or algorithm.head=NAME of a run, "
        "or give adapt a list of names."
    )


def is_inside(name: str, module: str) -> bool:
    return f"{name}.".startswith(f"{module}.")


def _is_layer(module: nn.Module) -> bool:
    return not any(layer_of(name.rpartition(".")[0]) for name, _ in module.named_parameters())


def _weights(model: nn.Module) -> dict[str, str]:
    """The layer of each parameter, but for those that only scale or shift what another layer has produced."""
    layers = {}
    for name, parameter in model.named_parameters():
        path = layer_of(name.rpartition(".")[0])
        layer = model.get_submodule(path)
        per_channel = "Norm" in type(layer).__name__ or isinstance(layer, nn.PReLU) or name.endswith("bias")
        adjusts = parameter.ndim < 2 and (per_channel or parameter.numel() == 1)
        if not (adjusts or isinstance(layer, nn.LayerNorm | nn.RMSNorm)):
            layers[name] = path
    return layers


def _trial(model: nn.Module, within: str, loss_fn: Loss, batch: Any) -> tuple[set[str], bool]:
    rebindable = Rebindable(model)
    copies = {
        name: p.detach().clone().requires_grad_(p.is_floating_point() or p.is_complex())
        for name, p in rebindable.parameters.items()
    }
    owners = {id(copies[name]): layer for name, layer in _weights(model).items()}
    layers = {name: m for name, m in model.named_modules() if name == layer_of(name) and _is_layer(m)}
    layers = {name: m for name, m in layers.items() if _weights(m)}
    batch = map_tensors(lambda tensor: tensor.detach().clone(), batch)
    produced: dict[_Node, str] = {}
    outputs: list[_Node] = []

    def run() -> None:
        # The pass takes these hooks back.
        hooks: list[tuple[nn.Module, Any]] = [
            (m, partial(_mark, produced, name)) for name, m in layers.items()
        ]
        hooks.append((model.get_submodule(within), lambda _, __, out: outputs.extend(_nodes(logits_of(out)))))
        for module, hook in hooks:
            if not isinstance(module, torch.jit.ScriptModule):
                module.register_forward_hook(hook)
        if isinstance(loss_fn, Objective) or not (isinstance(batch, tuple | list) and len(batch) == 2):
            result = evaluate(model, loss_fn, batch)[0]
        else:
            result = logits_of(call(model, batch[0]))
        # An Objective may call the model's parts, and never the model.
        outputs.extend([] if outputs else _nodes(result))

    with RandomState(torch_streams(copies.values())), torch.enable_grad():
        rebindable.trial(copies, batch, run)
    return _last_layers(outputs, produced, owners), layers.keys() <= set(produced.values())


def _mark(produced: dict[_Node, str], name: str, layer: nn.Module, args: Any, result: Any) -> None:
    for node in _nodes(result):
        produced.setdefault(node, name)


def _nodes(value: Any) -> list[_Node]:
    return [t.grad_fn for t in tree_flatten(value)[0] if isinstance(t, Tensor) and t.grad_fn is not None]


def _last_layers(outputs: list[_Node], produced: dict[_Node, str], owners: dict[int, str]) -> set[str]:
    """Walk back from the outputs to the nearest layers, and drop each that feeds another of them."""

    def bare_weight(start: _Node) -> set[str]:
        """The layer of a weight that is used without calling it, as in `F.linear(x, layer.weight)`."""
        layers = set()
        for node in nodes_behind([start]):
            if (key := id(getattr(node, "variable", None))) in owners:
                layers.add(owners[key])
            if node in produced or len(layers) > 1:
                return set()
        return layers

    nearest: dict[_Node, set[str]] = {}
    for node in nodes_behind(outputs, is_last=nearest.__contains__):
        if layers := {produced[node]} if node in produced else set().union(*map(bare_weight, _parents(node))):
            nearest[node] = layers
    feeding = set(nodes_behind([parent for node in nearest for parent in _parents(node)]))
    return set().union(*(layers for node, layers in nearest.items() if node not in feeding))


def _parents(node: _Node) -> list[_Node]:
    return [parent for parent, _ in node.next_functions if parent is not None]
