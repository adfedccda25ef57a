"""What is minimised: a loss function on `(inputs, targets)`, or any function of the model and a batch."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor, nn

from maml.errors import UserError


@dataclass(frozen=True)
class Objective:
    """A loss that needs more than outputs and targets. It goes wherever a `loss_fn` does.

    Each argument is also a read-only attribute.

    Args:
        fn: A function `fn(model, batch)`. It gets the model with its current adapted weights, and a batch of
            any structure. It returns the batch's mean loss, or `(loss, outputs)` to have the outputs in the
            result. For a Hugging Face model, it can be `lambda model, batch: model(**batch).loss`.
        side_effects: Set this if `fn` makes rollouts or reads a stream. It is then called once for each
            inner step and each scoring of the queries, and never to measure memory, to recompute a step or
            after an error. `batch_norm="support"` and the implicit estimator still get the further pass
            over the support set that they need. No memory budget applies, and tasks run one at a time
            unless `tasks_per_batch` is given, for which `fn` must be able to run under `vmap`.

    Example:
        >>> import torch, maml
        >>> from torch.nn.functional import mse_loss
        >>> model = torch.nn.Linear(1, 1, bias=False)
        >>> _ = torch.nn.init.zeros_(model.weight)
        >>> def with_decay(model, batch):
        ...     return mse_loss(model(batch["x"]), batch["y"]) + model.weight.square().sum()
        >>> batch = {"x": torch.tensor([[1.0]]), "y": torch.tensor([[1.0]])}
        >>> maml.adapt(model, maml.Objective(with_decay), batch, steps=5, lr=0.25).params["weight"].item()
        0.5
    """

    fn: Callable[[Any, Any], Any]
    side_effects: bool = field(default=False, kw_only=True)


Loss = Objective | Callable[[Any, Any], Tensor]


def has_side_effects(*losses: Loss) -> bool:
    return any(isinstance(loss, Objective) and loss.side_effects for loss in losses)


def call(model: Callable[..., Any], inputs: Any) -> Any:
    """A tuple of inputs is passed as positional arguments, a mapping as keywords."""
    if type(inputs) is tuple:  # A named tuple, such as a PackedSequence, is one argument.
        return model(*inputs)
    return model(**inputs) if isinstance(inputs, Mapping) else model(inputs)


def logits_of(outputs: Any) -> Any:
    """The logits of a Hugging Face `ModelOutput`. Any other outputs are returned as they are."""
    return outputs["logits"] if isinstance(outputs, Mapping) and "logits" in outputs else outputs


def score(loss_fn: Callable[[Any, Any], Any], outputs: Any, targets: Any) -> Any:
    """PyTorch's own losses take only tensors, so they get the logits. Any other gets all the outputs."""
    home = getattr(loss_fn.func if isinstance(loss_fn, partial) else loss_fn, "__module__", None)
    is_stock = home in ("torch.nn.functional", "torch.nn.modules.loss")
    return loss_fn(logits_of(outputs) if is_stock else outputs, targets)


def evaluate(model: nn.Module, loss_fn: Loss, batch: Any) -> tuple[Tensor, Any]:
    """The loss as a scalar, and the model's outputs (None if an `Objective` keeps them to itself)."""
    if isinstance(loss_fn, Objective):
        result = loss_fn.fn(model, batch)
        loss, outputs = result if isinstance(result, tuple) and len(result) == 2 else (result, None)
    else:
        if isinstance(loss_fn, type):
            raise UserError(f"The loss is a class. Pass an instance of it: {loss_fn.__name__}().")
        if not callable(loss_fn):
            raise UserError(f"The loss must be a function or a maml.Objective, not {_describe(loss_fn)}.")
        if not isinstance(batch, (tuple, list)) or len(batch) != 2:
            raise UserError(
                f"A batch must be a pair (inputs, targets), but this is {_describe(batch)}. "
                "For any other structure, pass maml.Objective(fn) in place of loss_fn."
            )
        outputs = call(model, batch[0])
        loss = score(loss_fn, outputs, batch[1])
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        raise UserError(
            f"The loss must be one number in a tensor, the batch's mean, but it is {_describe(loss)}."
        )
    return loss.reshape(()) if loss.ndim else loss, outputs


def _describe(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"a tensor of shape {tuple(value.shape)}"
    kind = type(value).__name__
    return f"a {kind} of length {len(value)}" if isinstance(value, (tuple, list)) else f"a {kind}"
