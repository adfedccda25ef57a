"""The errors and warnings that users can catch or filter by class, and how we quote others' errors."""


class UserError(ValueError):
    """Bad input. The message names the cause and the fix, and the commands show it without a traceback."""


class PolicyWarning(UserWarning):
    """The policy did something other than what was expected of it, and says why."""


class KernelError(RuntimeError):
    """No kernel that the policy was allowed to try could run a convolution."""


class NotBatchable(Exception):
    """The model does something that only works one task at a time. The library catches this itself."""


class Stopped(KeyboardInterrupt):
    """A signal ended a run, which saved itself first. No ``except Exception`` swallows it."""

    def __init__(self, signal: int) -> None:
        super().__init__(signal)
        self.signal = signal


def one_line(error: BaseException) -> str:
    """The error's text without its line breaks, to be quoted in a report or a message."""
    return " ".join(str(error).split())
