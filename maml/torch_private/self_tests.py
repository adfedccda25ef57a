"""Have each private call prove itself by its behaviour, once, before anything relies on it.

A later PyTorch may drop such a call, or keep its name and change what it does. Either way the proof fails.
"""

import threading
from collections.abc import Callable
from functools import cache, wraps
from typing import Any, NoReturn, ParamSpec, TypeVar

import torch

from maml.errors import UserError

P = ParamSpec("P")
T = TypeVar("T")
Proof = Callable[[], bool]

_PROVER = "maml proof"


def private(proof: Proof, way_out: Callable[..., Any]) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Unless `proof` holds, `way_out` is called in place of the function, with the same arguments."""
    _proofs.add(proof)

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        call: Callable[..., T] = function

        @wraps(function)
        def guarded(*args: Any) -> Any:
            return call(*args) if proof in _held or holds(proof) else way_out(*args)

        return guarded  # type: ignore[return-value]

    return decorate


def holds(proof: Proof) -> bool:
    # A proof makes the very calls that it is about.
    return threading.current_thread().name == _PROVER or _tried(proof)


@cache
def _tried(proof: Proof) -> bool:
    def run() -> None:
        try:
            if proof():
                _held.add(proof)
        except Exception:  # Whatever went wrong, the call is not to be trusted.
            return

    # A thread of its own has none of the caller's modes, transforms and hooks, and can spoil none.
    thread = threading.Thread(target=run, name=_PROVER)
    thread.start()
    thread.join()
    return proof in _held


def failed_self_tests() -> list[str]:
    return sorted(proof.__name__.strip("_") for proof in _proofs if not holds(proof))


def forget_self_tests() -> None:
    """For tests, which change PyTorch under a running process."""
    _held.clear()
    _tried.cache_clear()


def answering(value: Any) -> Callable[..., Any]:
    """A way out that gives a safe answer."""
    return lambda *args: value


def refusing(ability: str, advice: str = "") -> Callable[..., NoReturn]:
    """The way out where no answer is safe."""

    def refuse(*args: Any) -> NoReturn:
        raise UserError(
            f"With PyTorch {torch.__version__}, this library cannot {ability}, as a private interface has "
            f"changed. {advice}Use a newer maml-trainer, or PyTorch 2.11 to 2.16."
        )

    return refuse


def closed_over(function: Any, name: str) -> Any:
    names = function.__code__.co_freevars
    return function.__closure__[names.index(name)].cell_contents if name in names else None


def leaf() -> torch.Tensor:
    """A tensor for proofs, whatever the default dtype and device are."""
    return torch.ones(2, 3, dtype=torch.float32, device="cpu", requires_grad=True)


_held: set[Proof] = set()
_proofs: set[Proof] = set()
