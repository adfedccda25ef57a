"""Every PyTorch function that a policy replaces."""

from collections.abc import Callable
from typing import Any

from maml.ops import linear
from maml.ops.attention import calls as attention_calls
from maml.ops.conv import calls as conv_calls
from maml.ops.distances import pairwise, vector_norms
from maml.ops.formulas import (
    activations,
    embeddings,
    grid_sample,
    linalg,
    losses,
    samplers,
    scatters,
    sparse,
    special,
)
from maml.ops.fused import activations as fused_activations
from maml.ops.fused import cross_entropy, norms
from maml.ops.norm import calls as norm_calls
from maml.ops.rnn import calls as rnn_calls

# A substitute takes the chooser, then the function's own arguments. NotImplemented means "use stock".
SUBSTITUTES: dict[Any, Callable[..., Any]] = {
    **conv_calls.SUBSTITUTES,
    **norm_calls.SUBSTITUTES,
    **rnn_calls.SUBSTITUTES,
    **attention_calls.SUBSTITUTES,
    **activations.SUBSTITUTES,
    **fused_activations.SUBSTITUTES,
    **cross_entropy.SUBSTITUTES,
    **norms.SUBSTITUTES,
    **linear.SUBSTITUTES,
    **pairwise.SUBSTITUTES,
    **embeddings.SUBSTITUTES,
    **grid_sample.SUBSTITUTES,
    **linalg.SUBSTITUTES,
    **losses.SUBSTITUTES,
    **samplers.SUBSTITUTES,
    **scatters.SUBSTITUTES,
    **sparse.SUBSTITUTES,
    **special.SUBSTITUTES,
    **vector_norms.SUBSTITUTES,
}
