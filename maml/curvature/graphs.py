"""One batch's first-order graph, as a function that multiplies vectors by that batch's matrix."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from maml.errors import UserError
from maml.functional.objective import Loss, Objective, evaluate, score
from maml.functional.weights import Tensors
from maml.policy.audit import raise_explained
from maml.policy.recomputation import for_second_order
from maml.torch_private import gradients_of, unintercepted
from maml.trees import split_tensors

# A name can come twice: for the model's copy, and for a parameter that the loss holds itself.
Named = list[tuple[str, Tensor]]
# From a vector, and whether the graph is needed again, to the terms of the product.
Graph = Callable[[Tensors, bool], Named]
Build = Callable[[nn.Module, Loss, Any, Named], Graph]


def hessian_graph(model: nn.Module, loss_fn: Loss, batch: Any, leaves: Named) -> Graph:
    loss, _ = for_second_order(lambda: evaluate(model, loss_fn, batch))
    gradients = _gradients([(loss, torch.ones_like(loss))], leaves, create=True)
    if not gradients:
        _require_dependence(model, loss)
    return lambda vector, again: _gradients([(g, vector[name]) for name, g in gradients], leaves, again)


def gauss_newton_graph(model: nn.Module, loss_fn: Loss, batch: Any, leaves: Named) -> Graph:
    """Jv is the derivative of Jᵀu in u, so this needs no more of a layer than the Hessian does."""
    loss, outputs, arguments = for_second_order(lambda: _split_at_outputs(model, loss_fn, batch))
    slopes = _gradients([(loss, torch.ones_like(loss))], list(arguments.items()), create=True)
    if not slopes:
        raise UserError(
            "The Gauss-Newton matrix needs outputs that depend on the parameters, and a loss that depends "
            "on those outputs. Look for detach(), no_grad() or argmax in the model and the loss."
        )
    dummies = [(key, torch.ones_like(outputs[key], requires_grad=True)) for key, _ in slopes]
    pulled = _gradients([(outputs[key], u) for key, u in dummies], leaves, create=True)

    def multiply(vector: Tensors, again: bool) -> Named:
        pushed = dict(_gradients([(g, vector[name]) for name, g in pulled], dummies, True))
        bent = _gradients(
            [(s, pushed[key]) for key, s in slopes if key in pushed], [*arguments.items()], True
        )
        return _gradients([(outputs[key], b) for key, b in bent], leaves, again)

    return multiply


def summed(terms: Named, parameters: Tensors, vector: Tensors) -> Tensors:
    """Add the terms by name, in unshared tensors. Autograd may return views, or one tensor twice."""
    taken = {id(entry.untyped_storage()) for entry in vector.values()}
    product: Tensors = {}
    for name, term in terms:
        parameter = parameters[name]
        if name in product:
            product[name] = product[name] + term
        elif term.is_sparse or term.stride() != parameter.stride() or id(term.untyped_storage()) in taken:
            product[name] = torch.zeros_like(parameter).add_(term)
        else:
            taken.add(id(term.untyped_storage()))
            product[name] = term
    return {name: product[name] if name in product else torch.zeros_like(p) for name, p in parameters.items()}


def _gradients(
    seeds: list[tuple[Tensor, Tensor]], leaves: Named, again: bool = False, *, create: bool = False
) -> Named:
    """From outputs and their gradients to the gradient of each leaf that has one."""
    with unintercepted():
        seeds = [seed for seed in seeds if seed[0].requires_grad]
    if not seeds or not leaves:
        return []
    outputs, directions = zip(*seeds, strict=True)
    try:
        gradients = gradients_of(outputs, [leaf for _, leaf in leaves], directions, again or create, create)
    except RuntimeError as error:  # A kept graph is used outside the policy.
        raise_explained(error)
        raise
    return [(name, g) for (name, _), g in zip(leaves, gradients, strict=True) if g is not None]


def _require_dependence(model: nn.Module, loss: Tensor) -> None:
    """Refuse a loss that uses no trainable parameter. One that only skips the chosen ones is fine."""
    trainable: Named = [(name, p) for name, p in model.named_parameters() if p.requires_grad]
    if not _gradients([(loss, torch.ones_like(loss))], trainable):
        raise UserError(
            "The loss does not depend on any trainable parameter. "
            "Look for detach(), no_grad() or argmax in the model and the loss."
        )


def _split_at_outputs(model: nn.Module, loss_fn: Loss, batch: Any) -> tuple[Tensor, Tensors, Tensors]:
    """The loss, the model's outputs, and the tensors that stand for them in the loss."""
    if isinstance(loss_fn, Objective):
        loss, output = evaluate(model, loss_fn, batch)
        if not isinstance(output, Tensor):
            raise UserError(
                "The Gauss-Newton matrix must know where the model ends and the loss begins. Have the "
                "Objective return (loss, output), with the one tensor from which the loss was computed."
            )
        only = {"output": output} if output.requires_grad else {}
        return loss, only, only
    outputs: Tensors = {}
    arguments: Tensors = {}

    # One output may be computed from another, and only the loss's own partial derivatives are wanted.
    def cut(output: Any, targets: Any) -> Tensor:
        tensors, rebuild = split_tensors(output)
        for place, tensor in enumerate(tensors):
            if tensor.requires_grad:
                outputs[str(place)], arguments[str(place)] = tensor, tensor.detach().requires_grad_()
                tensors[place] = arguments[str(place)].clone()
        return score(loss_fn, rebuild(tensors), targets)

    return evaluate(model, cut, batch)[0], outputs, arguments
