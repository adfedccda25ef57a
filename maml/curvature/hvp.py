"""The product of a loss's Hessian with a vector."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from maml import torch_private
from maml.curvature.batches import own_copy
from maml.curvature.graphs import Named, hessian_graph, summed
from maml.curvature.space import checked, select
from maml.functional.objective import Loss
from maml.functional.python_state import without_trace
from maml.functional.weights import Rebindable, Tensors
from maml.policy.library_call import library_call
from maml.policy.policy import Policy
from maml.trees import recordable, recording


def hvp(model: nn.Module, loss_fn: Loss, batch: Any, vector: Mapping[str, Tensor]) -> Tensors:
    """Multiply the Hessian of one batch's loss by a vector, and leave `model` as it was.

    It keeps no graph, and does not check that the loss repeats. For many products or batches, use `Hessian`.

    Args:
        model: Any module. Frozen parameters are skipped, unused ones get zeros, and tied ones stay tied.
        loss_fn: A function `loss_fn(outputs, targets)` that gives the batch's mean loss, or an `Objective`.
        batch: `(inputs, targets)`. A tuple of inputs is passed positionally, and a dict as keywords.
        vector: A tensor for each trainable parameter, keyed like `model.named_parameters()`.

    Returns:
        A dict with a detached tensor for each trainable parameter, in its dtype, device and layout.

    Example:
        >>> import torch, maml
        >>> model = torch.nn.Linear(2, 1, bias=False)
        >>> x, y = torch.tensor([[1.0, 0.0], [0.0, 2.0]]), torch.zeros(2, 1)
        >>> maml.hvp(model, torch.nn.MSELoss(), (x, y), {"weight": torch.ones(1, 2)})
        {'weight': tensor([[1., 4.]])}
    """
    with library_call(model), recording():
        with torch_private.unintercepted():  # Hundreds of small calls, none of which a policy needs to see.
            rebindable = Rebindable(model)
            trainable = select(rebindable)
            directions = checked(vector, rebindable, trainable)
            # Copies, so that the user's gradient hooks and a layer's in-place writes stay out of it.
            # They are not leaves, as asking autograd whether it wants a leaf's gradient is slow.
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
            terms = rebindable.run(weights, buffers, lambda: without_trace(batch, multiply))
        with torch_private.unintercepted():
            return summed(terms, trainable, directions)
