"""A backbone that gives features: how to tell it from a classifier, and the head that ProtoNet adds to it."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from maml.errors import UserError
from maml.functional.objective import Loss, call, has_side_effects
from maml.meta.algorithm.prototypes import labels_of
from maml.meta.engine.data_parallel import without_ddp
from maml.policy.policy import Policy, scratch_copy
from maml.randomness import RandomState, torch_streams
from maml.state.edits import eval_edits, with_edits
from maml.torch_private import guard_value, untraced
from maml.trees import map_tensors

# The `head` of a model that has none.
NO_HEAD = "none"
# The least cosine between two sets of logits that differ only by rounding.
_ALIKE = 0.999


class PrototypeHead(nn.Module):
    """A linear layer of any size. It is empty, and passes its input on, until prototypes fill it."""

    def __init__(self, like: Tensor) -> None:
        super().__init__()
        self.weight = nn.Parameter(like.new_zeros(0, 0), requires_grad=False)
        self.bias = nn.Parameter(like.new_zeros(0), requires_grad=False)

    def forward(self, features: Tensor) -> Tensor:
        return F.linear(features, self.weight, self.bias) if self.weight.numel() else features


class WithHead(nn.Module):
    """A `backbone` and a `head` for its features."""

    def __init__(self, backbone: nn.Module, like: Tensor) -> None:
        super().__init__()
        self.backbone, self.head = backbone, PrototypeHead(like)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        outputs = self.backbone(*args, **kwargs)
        if not isinstance(features := _pooled(outputs), Tensor):
            raise UserError(
                "A model without a head must return its features as one tensor, or as pooler_output, and "
                f"{type(self.backbone).__name__} returns a {type(outputs).__name__} without them."
            )
        return self.head(features.flatten(1))


def count_classes(batches: Iterable[Any]) -> int:
    """One more than the highest label of these support sets. A compiled step holds only for that number."""
    highest = torch.cat([labels_of(batch) for batch in batches]).max()
    with untraced():
        last = int(highest)
    guard_value(highest == last)
    return last + 1


def gives_features(
    model: nn.Module, loss_fn: Loss, batches: Iterable[Any], classes: int | None = None
) -> bool:
    """Whether a trial call shows that the model's output is not the logits of one of its linear layers.

    Logits may be scaled, or pass a softmax. Anything else, such as a ReLU or a norm, would spoil prototypes.
    If the number of `classes` is known, an output of another width is no logits either.
    """
    if has_side_effects(loss_fn):
        return False
    results: list[Tensor] = []

    def with_noise(layer: nn.Module, args: Any, result: Tensor) -> Tensor:
        # Rows of several lengths show what follows the layer, even if its weights are all zero.
        noise = torch.randn(result.shape, generator=torch.Generator().manual_seed(0), device="cpu")
        noise[::2] *= 4
        results.append(noise)
        return noise.to(result, copy=True)

    def run(inputs: Any) -> Any:
        for layer in model.modules():
            if isinstance(layer, nn.Linear):
                layer.register_forward_hook(with_noise)  # The pass takes it back.
        return with_edits(eval_edits(model.modules()), partial(call, model, inputs))

    with untraced(), torch.no_grad(), scratch_copy(Policy.current()):
        batch = map_tensors(Tensor.clone, next(iter(batches)))
        labels_of(batch)
        with RandomState(torch_streams(model.parameters())):
            outputs = without_ddp(model).trial({}, batch, partial(run, batch[0]))
        if not isinstance(outputs, Tensor):
            return isinstance(outputs, Mapping) and "last_hidden_state" in outputs
        rows = outputs.cpu().float()
        if rows.ndim == 2 and classes not in (None, rows.shape[1]):
            return True
        return rows.ndim > 1 and not any(_alike(r, logits) for r in (rows, rows.log()) for logits in results)


def _pooled(outputs: Any) -> Any:
    return outputs.get("pooler_output") if isinstance(outputs, Mapping) else outputs


def _alike(rows: Tensor, logits: Tensor) -> bool:
    """Whether `rows` are the first columns of `logits`, but for one factor and a shift of each row."""
    if rows.ndim != 2 or (logits := logits[..., : rows.shape[1]]).shape != rows.shape:
        return False
    ours, theirs = ((t - t.mean(dim=1, keepdim=True)).flatten() for t in (rows, logits))
    return bool(F.cosine_similarity(ours, theirs, dim=0) > _ALIKE)
