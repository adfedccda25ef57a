"""The policy: the one object that users hold."""

import threading
from typing import NamedTuple, Self

from maml import torch_private
from maml.errors import UserError
from maml.ops.chooser import Chooser
from maml.policy.intercept import Interceptor
from maml.policy.report import Report
from maml.policy.router import Router

ROUTES = ("auto", "cudnn", "contiguous", "native", "stock")


class Policy:
    """Routes every convolution in a `with` block, and all of its derivatives, to a kernel.

    The backward pass follows the policy even if it runs after the block or on another thread. A
    policy can be entered again and again, and keeps what it learnt. The innermost one rules.

    Args:
        route: "cudnn" (the vendor library on the tensors as they are; oneDNN on a CPU), "contiguous"
            (the same on fresh dense copies), "native" (no vendor convolution), "auto" (one of these
            per shape and direction) or "stock" (intercept nothing).
        deterministic: Let no choice depend on a clock.
    """

    def __init__(self, route: str = "auto", *, deterministic: bool = False) -> None:
        if route not in ROUTES:
            raise UserError(f"There is no route {route!r}. Choose one of {', '.join(ROUTES)}.")
        self._router = Router(route)

    @property
    def route(self) -> str:
        return self._router.route

    @staticmethod
    def current() -> "Policy":
        """This thread's innermost active policy, or else the lasting automatic one."""
        return _active.entries[-1].policy if _active.entries else _AUTOMATIC

    def report(self) -> Report:
        """Per shape and direction: route, kernel, reason, calls and time."""
        return self._router.report()

    def __enter__(self) -> Self:
        entries = _active.entries
        outer = entries[-1].interceptor if entries else None
        if outer is not None:
            outer.chooser = None
        # Every mode on the stack costs time on every call, so nested policies share one if they can.
        shared = outer is not None and torch_private.innermost_function_mode() is outer
        interceptor = outer if outer is not None and shared else Interceptor().__enter__()
        entries.append(_Entry(self, interceptor, shared))
        entries[-1].take_over()
        return self

    def __exit__(self, *exception: object) -> None:
        entries = _active.entries
        entry = entries.pop()
        if not entry.shared:
            entry.interceptor.__exit__(None, None, None)
        if entries:
            entries[-1].take_over()

    def __repr__(self) -> str:
        return f"Policy({self.route!r})"


def chooser_of(policy: Policy) -> Chooser:
    """For the library's own functions, which add notes to the report."""
    return policy._router


class _Entry(NamedTuple):
    policy: Policy
    interceptor: Interceptor
    shared: bool

    def take_over(self) -> None:
        self.interceptor.chooser = None if self.policy.route == "stock" else chooser_of(self.policy)


class _Active(threading.local):
    def __init__(self) -> None:
        self.entries: list[_Entry] = []


_active = _Active()
_AUTOMATIC = Policy()
