"""Test each private call by its behaviour, once, before anything relies on it.

A later PyTorch may drop such a call, or keep its name and change what it does. Either way its self-test
fails, and its fallback is called instead.
"""

import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial, update_wrapper
from typing import Any, NoReturn, ParamSpec, TypeVar

import torch

from maml.errors import UserError

P = ParamSpec("P")
T = TypeVar("T")
SelfTest = Callable[[], bool]

_THREAD = "maml self-test"
_self_tests: set[SelfTest] = set()
_passed: set[SelfTest] = set()
# Each private call, with the function that it runs until its self-test has passed.
_calls: list[tuple[Any, Callable[..., Any]]] = []


def private(self_test: SelfTest, fallback: Callable[..., Any]) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Unless `self_test` passes, `fallback` is called in place of the function, with the same arguments."""
    _self_tests.add(self_test)

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        def first_use(*args: Any) -> Any:
            if not passes(self_test):
                return fallback(*args)
            if self_test in _passed:
                _point(call, function)
            return function(*args)  # type: ignore[call-arg]

        call = update_wrapper(partial(first_use), function)
        _calls.append((call, first_use))
        return call  # type: ignore[return-value]

    return decorate


def _point(call: Any, function: Callable[..., Any]) -> None:
    """Make the `partial` object `call` run `function`, so that later calls pay for no check and no frame."""
    call.__setstate__((function, (), {}, vars(call)))


def passes(self_test: SelfTest) -> bool:
    """Run `self_test` on first use. Within any self-test this is true, so that the real calls are made."""
    return threading.current_thread().name == _THREAD or _run_once(self_test)


@cache
def _run_once(self_test: SelfTest) -> bool:
    def run() -> None:
        with suppress(Exception):  # Any error means that the private call cannot be trusted.
            if self_test():
                _passed.add(self_test)

    # A new thread has none of the caller's modes, transforms and hooks, and cannot disturb them.
    thread = threading.Thread(target=run, name=_THREAD)
    thread.start()
    thread.join()
    return self_test in _passed


def failed_self_tests() -> list[str]:
    return sorted(self_test.__name__.strip("_") for self_test in _self_tests if not passes(self_test))


def forget_self_tests() -> None:
    """Make each self-test run again, for tests that change PyTorch under a running process."""
    _passed.clear()
    _run_once.cache_clear()
    for call, first_use in _calls:
        _point(call, first_use)


def answering(value: Any) -> Callable[..., Any]:
    """A fallback that always returns `value`, which must be safe whatever the true answer is."""
    return lambda *args: value


def refusing(ability: str, advice: str = "") -> Callable[..., NoReturn]:
    """A fallback that raises, for calls to which no answer is safe."""

    def refuse(*args: Any) -> NoReturn:
        raise UserError(
            f"With PyTorch {torch.__version__}, this library cannot {ability}, as a private interface has "
            f"changed. {advice}Use a newer maml-trainer, or PyTorch 2.11 to 2.16."
        )

    return refuse


def closed_over(function: Any, name: str) -> Any:
    """The variable `name` in the closure of `function`, or None."""
    names = function.__code__.co_freevars
    return function.__closure__[names.index(name)].cell_contents if name in names else None


def leaf() -> torch.Tensor:
    """A tensor for self-tests, whatever the default dtype and device are."""
    return torch.ones(2, 3, dtype=torch.float32, device="cpu", requires_grad=True)
