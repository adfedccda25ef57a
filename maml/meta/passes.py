"""What an algorithm may change about each pass through the model. These defaults change nothing."""

from dataclasses import dataclass

from maml.functional.objective import Loss


@dataclass(frozen=True)
class Passes:
    #: Whether the batch of a query pass is the pair of the support set and the query set.
    reads_support: bool = False
    #: Buffers that keep the writes of every pass. The others keep only those of the first.
    lasting_buffers: tuple[str, ...] = ()

    def support(self, loss_fn: Loss, index: int) -> Loss:
        """For the support set, after `index` inner steps."""
        return loss_fn

    def query(self, loss_fn: Loss, support_loss_fn: Loss, index: int) -> Loss:
        return loss_fn
