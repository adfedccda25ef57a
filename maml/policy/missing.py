"""PyTorch's errors for a missing derivative, with a way out that is open to a user."""

import re

from maml.errors import UserError

_IN_REVERSE = (
    "Write that step in other operators, detach its input or freeze the layers up to it, or use a "
    "first-order method such as first_order=True."
)
_IN_FORWARD = "Use reverse mode, as maml.hvp and torch.func.grad do, or write that step in other operators."
# Each pattern finds the operator's name.
_ADVICE = {
    r"derivative for '?([\w:.]+)'? is not implemented": _IN_REVERSE,
    r"backward through (\S+) but no autograd formula was registered": _IN_REVERSE,
    r"double backwards on (\S+) not supported": _IN_REVERSE,
    r"Trying to use forward AD with (\S+) that does not support it": _IN_FORWARD,
}


class MissingDerivative(UserError, NotImplementedError):
    """Code that catches PyTorch's own error still catches this one."""


def explained(error: BaseException) -> MissingDerivative | None:
    """The same fault without PyTorch's advice to its own developers. None for any other error."""
    if isinstance(error, RuntimeError) and not isinstance(error, MissingDerivative):
        for pattern, advice in _ADVICE.items():
            if found := re.search(pattern, str(error)):
                text = f"PyTorch lacks a derivative of {found[1]} that is needed here ({found[0]}). {advice}"
                return MissingDerivative(text).with_traceback(error.__traceback__)
    return None


def raise_explained(error: BaseException) -> None:
    if (better := explained(error)) is not None:
        raise better from None
