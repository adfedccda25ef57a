"""The policy: the one object that users hold."""

import os
import threading
import warnings
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

from maml import torch_private
from maml.errors import PolicyWarning, UserError
from maml.kernels.routes import KERNEL_ROUTES
from maml.ops.context import Chooser
from maml.policy import plan, recomputation
from maml.policy.audit import raise_explained
from maml.policy.fusing import Fuser
from maml.policy.intercept import Interceptor
from maml.policy.layer import Layers
from maml.policy.library_call import UNWINDERS, is_exact, library_call
from maml.policy.pins import Pin
from maml.policy.report import Report
from maml.policy.router import Router

ROUTES = ("auto", *KERNEL_ROUTES, "stock")


class Policy:
    """A context manager that gives unmodified PyTorch code right higher-order derivatives.

    Within the `with` block, and in this thread only, the policy replaces the operators whose derivatives
    PyTorch lacks or gets wrong, and picks a kernel for each convolution. A backward pass follows the policy
    of its forward pass, even if it runs after the block or on another thread. You can enter a policy many
    times, and it keeps its measurements. Of nested policies, the innermost applies.

    Args:
        route: The kind of kernel that convolutions use. "cudnn" is the vendor library (oneDNN on a CPU),
            "contiguous" is that library on fresh dense copies, and "native" uses no vendor convolution.
            "auto" times these for each shape that recurs, keeps the fastest, and tries the next if one
            refuses a call. "stock" changes nothing, and serves as a baseline.
        pins: `Pin` objects, which force a route for some convolutions. The first that matches applies.
        deterministic: Choose kernels by fixed rules or a loaded plan, and never by timing. PyTorch's
            deterministic mode has the same effect.

    Example:
        Stock PyTorch has no second derivative of `hardsigmoid`.

        >>> import torch, maml
        >>> x = torch.tensor(0.0, requires_grad=True)
        >>> with maml.Policy():
        ...     y = torch.nn.functional.hardsigmoid(x) ** 2
        ...     (slope,) = torch.autograd.grad(y, x, create_graph=True)
        >>> torch.autograd.grad(slope, x)[0]
        tensor(0.0556)
    """

    def __init__(self, route: str = "auto", *, pins: Iterable[Pin] = (), deterministic: bool = False) -> None:
        if route not in ROUTES:
            raise UserError(f"There is no route {route!r}. Choose one of {', '.join(ROUTES)}.")
        pins = (pins,) if isinstance(pins, Pin) else tuple(pins)
        if not all(isinstance(pin, Pin) for pin in pins):
            raise UserError('pins must be a list such as [maml.Pin("native", direction="weight_gradient")].')
        if pins and route == "stock":
            raise UserError(
                "The stock route intercepts nothing, so it cannot have pins. Use the route 'auto'."
            )
        self._router = Router(route, pins, deterministic)
        fuser = Fuser(self._router)
        self._choosers = {exact: Layers(self._router, fuser, exact) for exact in (False, True)}

    @property
    def route(self) -> str:
        """The route that the policy was made with."""
        return self._router.route

    @staticmethod
    def current() -> "Policy":
        """Return the policy that the library's functions would use here.

        Returns:
            This thread's innermost active policy. Outside any `with` block, it is an "auto" policy that lasts
            as long as the process.
        """
        return _active.entries[-1].policy if _active.entries else _AUTOMATIC

    def report(self) -> Report:
        """Say which kernels have run under this policy, and why.

        Returns:
            A `Report`, which prints as a summary. Its `table()` has every shape.
        """
        return self._router.report()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Save the route, the pins and the kernel chosen for each shape, as a kernel plan.

        Args:
            path: The JSON file to write.
        """
        plan.write(Path(path), plan_of(self))

    @staticmethod
    def load(path: str | os.PathLike[str], *, deterministic: bool = False) -> "Policy":
        """Make a policy from a kernel plan, so that its shapes need not be timed again.

        Args:
            path: A file that `save` wrote.
            deterministic: As for `Policy`.

        Returns:
            The saved policy. If the file is damaged, or comes from other hardware or other library versions,
            you get a `PolicyWarning` and a fresh "auto" policy.

        Raises:
            UserError: The file cannot be read.
        """
        try:
            saved = plan.decode(plan.read(Path(path)))
        except plan.UnusablePlan as reason:
            warnings.warn(f"Ignoring the kernel plan {path}: {reason}.", PolicyWarning, stacklevel=2)
            return Policy(deterministic=deterministic)
        return _from_plan(saved, deterministic)

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy keeps what was learnt, if that holds where it is unpickled, and counts from zero.
        return _unpickle, (self.route, self._router.pins, self._router.deterministic, plan_of(self))

    def __enter__(self) -> Self:
        exact = is_exact()
        recomputation.enter(lambda reentrant: partial(self._run, exact))
        self._router.notice_flags()
        entries = _active.entries
        outer = entries[-1].interceptor if entries else None
        if outer is not None:
            outer.chooser = None
        # Every mode on the stack costs time on every call, so nested policies share one if they can.
        shared = outer is not None and torch_private.innermost_function_mode() is outer
        interceptor = outer if outer is not None and shared else Interceptor().__enter__()
        entries.append(_Entry(self, interceptor, shared, self._choosers[exact]))
        entries[-1].take_over()
        return self

    def __exit__(self, *exception: object) -> None:
        entries = _active.entries
        entry = entries.pop()
        recomputation.leave()
        if not entry.shared:
            entry.interceptor.__exit__(None, None, None)
        if entries:
            entries[-1].take_over()
        if isinstance(exception[1], NotImplementedError):  # Python code raises some where no mode sees them.
            raise_explained(exception[1])

    def _run(self, exact: bool, fn: Callable[[], Any]) -> Any:
        with library_call(exact=exact, recomputing=True), self:
            return fn()

    def __repr__(self) -> str:
        return f"Policy({self.route!r})"


def entered_policies() -> int:
    """How many `with` blocks of policies this thread is in."""
    return len(_active.entries)


def chooser_of(policy: Policy) -> Chooser:
    """The policy's chooser, for library code that calls operators directly."""
    return policy._choosers[is_exact()]


def for_a_run(policy: Policy) -> Policy:
    """Return `policy`, set to expect recurring calls, so that it picks the kernels of a training run."""
    policy._router.expect_recurrence()
    return policy


def note(subject: str, remark: str, *, warn: bool = False, advice: str | None = None) -> None:
    """Count a line in the active policy's report. With `warn`, also warn the first time.

    A slow path comes with `advice`, which says what the user may try, or is empty.
    """
    Policy.current()._router.note(subject, remark, warn=warn, advice=advice)


def is_deterministic() -> bool:
    """Whether the active policy forbids choices by timing."""
    return Policy.current()._router.deterministic


def _unwinder() -> Callable[[], None]:
    """A function that makes this thread's present policy the active one again."""
    entries, leave_scopes = _active.entries.copy(), recomputation.scope_unwinder()

    def unwind() -> None:
        leave_scopes()
        _active.entries[:] = entries
        if entries:
            entries[-1].take_over()

    return unwind


def scratch_copy(policy: Policy) -> Policy:
    """A policy with `policy`'s route and pins, for a trial that must not show in the report or warn."""
    copy = Policy(policy.route, pins=policy._router.pins, deterministic=True)
    copy._router.quiet = True
    return copy


def plan_of(policy: Policy) -> dict[str, Any]:
    """What `policy` has learnt, in plain values."""
    return plan.encode(plan.KernelPlan(policy.route, list(policy._router.pins), policy._router.sites()))


def adopt_plan(policy: Policy, data: Any, source: str) -> None:
    """Give `policy` the choices in `data`, keeping its own route and pins."""
    try:
        policy._router.adopt(plan.decode(data).sites)
    except plan.UnusablePlan as reason:
        warnings.warn(f"Ignoring the kernel plan {source}: {reason}.", PolicyWarning, stacklevel=2)


def _from_plan(saved: plan.KernelPlan, deterministic: bool) -> Policy:
    policy = Policy(saved.route, pins=saved.pins, deterministic=deterministic)
    policy._router.adopt(saved.sites)
    return policy


def _unpickle(route: str, pins: tuple[Pin, ...], deterministic: bool, data: dict[str, Any]) -> Policy:
    policy = Policy(route, pins=pins, deterministic=deterministic)
    adopt_plan(policy, data, "of a pickled policy")
    return policy


class _Entry(NamedTuple):
    policy: Policy
    interceptor: Interceptor
    shared: bool
    chooser: Chooser

    def take_over(self) -> None:
        self.interceptor.chooser = None if self.policy.route == "stock" else self.chooser


class _Active(threading.local):
    def __init__(self) -> None:
        self.entries: list[_Entry] = []


_active = _Active()
UNWINDERS.append(_unwinder)
_AUTOMATIC = Policy()
