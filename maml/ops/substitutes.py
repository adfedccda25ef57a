"""Every PyTorch function that a policy replaces."""

from collections.abc import Callable
from typing import Any

from maml.ops import attention_calls, conv_calls, norm_calls, other_calls, rnn_calls

# A substitute takes the chooser, then the function's own arguments. NotImplemented means "use stock".
SUBSTITUTES: dict[Any, Callable[..., Any]] = {
    **conv_calls.SUBSTITUTES,
    **norm_calls.SUBSTITUTES,
    **rnn_calls.SUBSTITUTES,
    **attention_calls.SUBSTITUTES,
    **other_calls.SUBSTITUTES,
}
