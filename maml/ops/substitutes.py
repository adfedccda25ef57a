"""Every PyTorch function that a policy replaces."""

from collections.abc import Callable
from typing import Any

from maml.ops import (
    activations,
    attention_calls,
    conv_calls,
    distances,
    embeddings,
    grid_sample,
    linalg,
    losses,
    norm_calls,
    rnn_calls,
    samplers,
    scatters,
    sparse,
    special,
    unpool,
    vector_norms,
)

# A substitute takes the chooser, then the function's own arguments. NotImplemented means "use stock".
SUBSTITUTES: dict[Any, Callable[..., Any]] = {
    **conv_calls.SUBSTITUTES,
    **norm_calls.SUBSTITUTES,
    **rnn_calls.SUBSTITUTES,
    **attention_calls.SUBSTITUTES,
    **activations.SUBSTITUTES,
    **distances.SUBSTITUTES,
    **embeddings.SUBSTITUTES,
    **grid_sample.SUBSTITUTES,
    **linalg.SUBSTITUTES,
    **losses.SUBSTITUTES,
    **samplers.SUBSTITUTES,
    **scatters.SUBSTITUTES,
    **sparse.SUBSTITUTES,
    **special.SUBSTITUTES,
    **unpool.SUBSTITUTES,
    **vector_norms.SUBSTITUTES,
}
