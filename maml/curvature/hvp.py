"""The product of a loss's Hessian with a vector."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from maml import torch_private
from maml.curvature.batches import own_copy
from maml.curvature.graphs import Named, hessian_graph, summed
from maml.curvature.space import checked, select
from maml.functional.objective import Loss
from maml.functional.trees import recordable, recording
from maml.functional.weights import Rebindable, Tensors
from maml.policy.borrowing import borrowing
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
        >>> import torch
        >>> model, x, y = nn.Linear(1, 1, bias=False), torch.tensor([[3.0]]), torch.zeros(1, 1)
        >>> hvp(model, nn.MSELoss(), (x, y), {"weight": torch.ones(1, 1)})
        {'weight': tensor([[18.]])}
    """
    with borrowing(model), recording():
        with torch_private.unintercepted():  # Hundreds of small calls, none of which a policy needs to see.
            rebindable = Rebindable(model)
            trainable = select(rebindable)
            directions = checked(vector, rebindable, trainable)
            # Copies, so that the user's gradient hooks and a layer's in-place writes stay out of it.
            # They are no leaves, as asking autograd whether it wants a leaf's gradient is slow.
            sources = recordable({name: p.detach() for name, p in trainable.items()})
            weights = torch_private.copies({name: p.requires_grad_() for name, p in sources.items()})
            buffers = rebindable.copy_buffers()
        batch = recordable(own_copy(batch, None))
        # The loss may also hold the parameters themselves, as weight decay over a list of them does.
        leaves = [*weights.items(), *trainable.items()]

        def multiply() -> Named:
            return hessian_graph(model, loss_fn, batch, leaves)(directions, False)

        with Policy.current():
            # The backward passes run inside too, as a checkpointed block reads its weights again.
            terms = rebindable.run(weights, buffers, multiply)
        with torch_private.unintercepted():
            return summed(terms, trainable, directions)
