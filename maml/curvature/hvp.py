"""The product of a loss's Hessian with a vector."""

from collections.abc import Mapping
from difflib import get_close_matches
from typing import Any

import torch
from torch import Tensor, nn

from maml.errors import UserError
from maml.functional.grad_mode import recordable, recording
from maml.functional.objective import Loss, evaluate
from maml.functional.trees import map_tensors
from maml.functional.weights import Rebindable, Tensors
from maml.policy.policy import Policy


def hvp(model: nn.Module, loss_fn: Loss, batch: Any, vector: Mapping[str, Tensor]) -> Tensors:
    """The Hessian of the loss in the trainable parameters, times `vector`. Leaves `model` as it was.

    Args:
        model: Any module. Frozen parameters are skipped, unused ones get zeros, tied ones stay tied.
        loss_fn: `loss_fn(output, targets)` giving the batch's mean, or an `Objective`.
        batch: `(inputs, targets)`. A tuple of inputs is passed positionally, a dict as keywords.
        vector: A tensor for each trainable parameter, keyed like `model.named_parameters()`.

    Returns:
        A detached tensor for each trainable parameter, with its dtype, device and layout.

    Example:
        >>> model, x, y = nn.Linear(1, 1, bias=False), torch.tensor([[3.0]]), torch.zeros(1, 1)
        >>> hvp(model, nn.MSELoss(), (x, y), {"weight": torch.ones(1, 1)})
        {'weight': tensor([[18.]])}
    """
    with recording(), Policy.current():
        rebindable = Rebindable(model)
        trainable = rebindable.trainable
        directions = _checked(vector, rebindable)
        batch = recordable(map_tensors(Tensor.detach, batch))
        # Copies, so that the user's gradient hooks and a layer's in-place writes stay out of it.
        weights = {name: p.detach().clone().requires_grad_() for name, p in trainable.items()}
        # The loss may also hold the parameters themselves, as weight decay over a list of them does.
        leaves = [*weights.items(), *trainable.items()]

        def multiply() -> list[tuple[str, Tensor]]:
            loss, _ = evaluate(model, loss_fn, batch)
            gradients = _gradients([loss], None, leaves, create_graph=True) if loss.requires_grad else []
            if not gradients:
                raise UserError(
                    "The loss does not depend on any trainable parameter. "
                    "Look for detach(), no_grad() or argmax in the model and the loss."
                )
            varying = [(name, gradient) for name, gradient in gradients if gradient.requires_grad]
            if not varying:
                return []
            return _gradients([g for _, g in varying], [directions[name] for name, _ in varying], leaves)

        # The backward passes run inside too, as a checkpointed block reads its weights again.
        terms = rebindable.run(weights, rebindable.copy_buffers(), multiply)
        return _summed(terms, trainable, directions)


def _summed(terms: list[tuple[str, Tensor]], parameters: Tensors, directions: Tensors) -> Tensors:
    """Tensors of their own: autograd may hand back a view of the vector, or one tensor for two parameters."""
    taken = {id(direction.untyped_storage()) for direction in directions.values()}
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
    outputs: list[Tensor],
    directions: list[Tensor] | None,
    leaves: list[tuple[str, Tensor]],
    *,
    create_graph: bool = False,
) -> list[tuple[str, Tensor]]:
    """The gradient of each leaf that has one, with the leaf's name."""
    tensors = [leaf for _, leaf in leaves]
    gradients = torch.autograd.grad(
        outputs, tensors, directions, create_graph=create_graph, allow_unused=True
    )
    return [(name, g) for (name, _), g in zip(leaves, gradients, strict=True) if g is not None]


def _checked(vector: Mapping[str, Tensor], model: Rebindable) -> Tensors:
    if not model.trainable:
        raise UserError("The model has no parameter that requires grad, so it has no Hessian.")
    if not hasattr(vector, "keys"):
        raise UserError(
            f"The vector must be a dict keyed like model.named_parameters(), not a {type(vector).__name__}."
        )
    for name in vector:
        if name not in model.parameters:
            raise UserError(f"The vector names {name!r}, {_why_unknown(name, model)}")
    if missing := [name for name in model.trainable if name not in vector]:
        raise UserError(f"The vector has no entry for {', '.join(missing)}. Give zeros to leave one out.")
    for name, parameter in model.trainable.items():
        entry = vector[name]
        if not isinstance(entry, Tensor):
            raise UserError(f"The vector's entry for {name} must be a tensor, not a {type(entry).__name__}.")
        if entry.shape != parameter.shape:
            raise UserError(
                f"The vector's entry for {name} has shape {tuple(entry.shape)}, "
                f"but the parameter has shape {tuple(parameter.shape)}."
            )
    return recordable({name: vector[name].detach().to(p) for name, p in model.trainable.items()})


def _why_unknown(name: str, model: Rebindable) -> str:
    tied = dict(model.model.named_parameters(remove_duplicate=False)).get(name)
    for first, parameter in model.parameters.items():
        if parameter is tied:
            return f"which is tied to {first!r}. Give it once, under that name."
    nearest = get_close_matches(str(name), model.trainable, n=1, cutoff=0)[0]
    return f"which is not a parameter of the model. Did you mean {nearest!r}?"
