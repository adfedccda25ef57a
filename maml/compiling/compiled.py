"""Decide, for each call, whether it is replayed, recorded, or only run.

A signature's first call is recorded, its second is compared with a replay, and the rest are replayed. Until
a replay has passed that comparison, the function itself runs, exactly once for each call.
"""

import functools
import sys
from collections import Counter
from collections.abc import Callable
from time import perf_counter
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor, nn

from maml import torch_private
from maml.compiling import backends
from maml.compiling.backends import Backend, Declined
from maml.compiling.comparison import SavedState
from maml.compiling.cuda_graph import gpu_of
from maml.compiling.python_state import Unguarded
from maml.compiling.signature import Signature, replaying
from maml.compiling.structure import is_more_than_data, take_apart
from maml.compiling.trace import Recording, Trace
from maml.errors import UserError, one_line
from maml.kernels.layout import KNOWN_DEVICES
from maml.kernels.refusals import is_healthy
from maml.kernels.settings import read_settings
from maml.policy.ledger import warn_at_user
from maml.policy.library_call import is_exact, library_call
from maml.policy.policy import Policy, is_deterministic, note
from maml.state.turns import Turn
from maml.trees import Structure
from maml.validation import check_choice

P = ParamSpec("P")
T = TypeVar("T")

MOST_SIGNATURES = 16
# A recording costs as much as some 40 eager calls. So a function starts with credit for this many, and
# earns more by replays, or slowly by eager calls. Arguments that keep coming back need no credit.
FREE_RECORDINGS = 6
_REPLAYS_PER_RECORDING, _EAGER_CALLS_PER_RECORDING, _CALLS_THAT_SHOW_RECURRENCE = 8, 1000, 8
# A signature's second recording is free if it comes within this many calls of the first.
_PATIENCE = 64
# An Inductor build costs what thousands of replays save. The first comes sooner for replays in a row.
REPLAYS_FOR_INDUCTOR, STEADY_REPLAYS_FOR_INDUCTOR = 2000, 50
# One CUDA graph replaces another only if it is faster by more than the clock's noise.
_MARGIN = 1.03
_CPU, _CUDA = torch.device("cpu"), torch.device("cuda")


def compile(fn: Callable[P, T], *, backend: str = "auto") -> Callable[P, T]:
    """Speed up a function that differentiates twice, by recording its operators and replaying them.

    The first two calls run `fn` itself, and later calls are replayed without Python or autograd. A call with
    other shapes, modes or Python values is recorded anew, for as long as replays repay that. If `fn` cannot
    be replayed, as when it calls `item()` or writes a file, it runs eagerly and a `PolicyWarning` says why.

    Args:
        fn: Any function of tensors, modules and plain values. It runs under `Policy.current()`, and must
            call `backward()` or `autograd.grad` itself.
        backend: "auto" uses a CUDA graph on a GPU, and Inductor for a call that keeps recurring.
            "graph" replays the recorded operators as they are, which needs no compiler and no waiting.

    Returns:
        A function with the arguments and results of `fn`, and the same effects on `.grad`, weights, buffers
        and random streams. Replayed results are detached.

    Example:
        >>> import torch, maml
        >>> @maml.compile
        ... def second_derivative_of_cube(x):
        ...     x = x.detach().requires_grad_()
        ...     (slope,) = torch.autograd.grad(x.pow(3).sum(), x, create_graph=True)
        ...     return torch.autograd.grad(slope.sum(), x)[0]
        >>> [second_derivative_of_cube(torch.tensor([float(x)])).item() for x in range(4)]
        [0.0, 6.0, 12.0, 18.0]
    """
    if not callable(fn):
        raise UserError(f"maml.compile takes a function, not a {type(fn).__name__}.")
    check_choice("backend", backend, ("auto", "graph"))
    compiled = Compiled(fn, inductor=backend == "auto", cuda_graph=backend == "auto")

    # A function, so that it can be a method too.
    @functools.wraps(fn, updated=())
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        return compiled(*args, **kwargs)  # type: ignore[no-any-return]

    return call


class Compiled(Unguarded):
    """A compiled function. The flags allow backends beside the cleaned graph, and `say` prints a notice."""

    def __init__(
        self,
        function: Callable[..., Any],
        *,
        inductor: bool,
        cuda_graph: bool,
        name: str | None = None,
        say: Callable[[str], None] = lambda line: print(line, file=sys.stderr, flush=True),
    ) -> None:
        self._function, self._inductor, self._cuda_graph, self._say = function, inductor, cuda_graph, say
        self._name = name or getattr(function, "__name__", type(function).__name__)
        # The key is the arguments' structure and shapes, and the modes. Unconfirmed signatures come last.
        self._signatures: dict[Any, list[Signature]] = {}
        self._calls, self._credit = 0, float(FREE_RECORDINGS)
        # Counts by a key's hash: calls that were not recorded, and recordings in a row that were unusable.
        self._passed_over, self._useless = Counter[int](), Counter[int]()
        self._has_built = False
        self._obstacle: str | None = None
        self._warned: set[str] = set()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._obstacle:
            return self._eagerly(self._obstacle, args, kwargs)
        if torch_private.recording_mode() is not None:  # An enclosing compiled function records this call.
            return self._function(*args, **kwargs)
        if reason := _why_not_here():
            return self._eagerly(reason, args, kwargs)
        self._calls += 1
        can_record = sys.getprofile() is None
        with torch_private.unintercepted():
            arguments: list[Tensor] = []
            form = take_apart((args, kwargs), arguments, is_more_than_data)
            key = form, _modes(), *map(_shape, arguments)
            novelty, match = "an argument's shape, a Python argument or a mode", None
            for signature in self._signatures.get(key, []).copy():
                with Turn(signature.trace.modules):
                    if isinstance(tensors := signature.gather(arguments), str):
                        novelty = tensors
                    elif signature.run is None or (can_record and self._is_due(signature)):
                        match = signature, tensors
                        break
                    elif (outputs := signature.replay(tensors)) is not None:
                        return self._finish(signature, tensors, outputs)
                    else:
                        novelty = "a value that the recorded call's way depends on, or a tensor's address"
        if not can_record:
            return self._eagerly("cannot be recorded while a Python profiler runs", args, kwargs)
        if not (match and self._is_paid_for(match[0])) and not self._may_record(key):
            advice = "Pass numbers that vary as tensors, and pad sizes that vary to a few"
            return self._eagerly(
                f"is seldom called twice alike: {novelty} keeps changing. {advice}", args, kwargs
            )
        with library_call():
            return self._record(key, arguments, match, args, kwargs)

    def _eagerly(self, reason: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._tell(f"ran eagerly, as it {reason}")
        with library_call(), Policy.current():
            return self._function(*args, **kwargs)

    def _finish(self, signature: Signature, tensors: list[Any], outputs: Any) -> Any:
        note(f"compile of {self._name}", f"replayed {signature.backend.name}")
        signature.count_replay(self._calls)
        self._credit = min(self._credit + 1 / _REPLAYS_PER_RECORDING, MOST_SIGNATURES)
        return signature.trace.finish(tensors, outputs)

    def _is_paid_for(self, signature: Signature) -> bool:
        """Whether recording the signature again costs no credit: it has a backend, or has recurred soon."""
        is_recent = self._calls - signature.last_call <= _PATIENCE
        return signature.run is not None or (is_recent and self._credit > -FREE_RECORDINGS)

    def _may_record(self, key: Any) -> bool:
        if self._credit >= 1:
            self._credit -= 1
            return True
        for signature in self._signatures.get(key, []).copy():
            if not self._is_paid_for(signature):  # Its guard would only cost time.
                self._drop(key, signature)
        self._credit += 1 / _EAGER_CALLS_PER_RECORDING
        if self._passed_over.total() > _CALLS_THAT_SHOW_RECURRENCE * MOST_SIGNATURES:
            self._passed_over.clear()  # Only recent calls count as recurrence.
        self._passed_over[hash(key)] += 1
        has_room = sum(map(len, self._signatures.values())) < MOST_SIGNATURES
        return has_room and self._passed_over[hash(key)] == _CALLS_THAT_SHOW_RECURRENCE

    def _is_due(self, signature: Signature) -> bool:
        """Whether a call that could be replayed is recorded again instead."""
        return self._may_climb(signature) or signature.needs_check()

    def _may_climb(self, signature: Signature) -> bool:
        """Whether it is time to try the next backend. Only Inductor's take long enough to wait."""
        if not signature.ladder:
            return False
        if not signature.ladder[0].by_inductor or signature.candidate is not None:
            return True
        is_steady = signature.streak >= STEADY_REPLAYS_FOR_INDUCTOR and not self._has_built
        has_recurred = is_steady or signature.replays >= REPLAYS_FOR_INDUCTOR
        return has_recurred and perf_counter() - signature.start >= signature.ladder[0].delay

    def _record(
        self,
        key: tuple[Structure, ...],
        arguments: list[Tensor],
        match: tuple[Signature, list[Any]] | None,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        """Run and record the function. `match` is the call's signature, if any, and its guard's tensors."""
        start = perf_counter()
        with replaying():
            before = match and SavedState(match[0].trace.program, match[0].trace.inputs(match[1]))
            recording = Recording(self._function, key[0], arguments)
        with Policy.current(), recording.watching():
            result = self._function(*args, **kwargs)
        with torch_private.unintercepted():
            afterwards: list[Tensor] = []
            if take_apart((args, kwargs), afterwards, is_more_than_data) != key[0] or any(
                ours is not theirs for ours, theirs in zip(arguments, afterwards, strict=True)
            ):
                recording.recorder.refuse("changes a list, a dict or a dataclass that it is given")
            if _modes() != key[1]:
                recording.refuse("changes one of PyTorch's settings, and leaves it so")
            trace = recording.trace(result)
            if match is None or before is None or not self._confirms(key, *match, trace, recording):
                self._keep(key, trace, recording)
                return result
            signature, tensors = match
            signature.checked(self._calls, perf_counter() - start)
            if signature.run is None or self._may_climb(signature):
                self._climb(signature, recording, before)
            # The clock decides when a check is made, so a check too returns the replay's result, bit for bit.
            elif (outputs := signature.replay_from(before, tensors)) is not None:
                note(f"compile of {self._name}", "checked its replays against the function")
                return self._finish(signature, tensors, outputs)
        return result

    def _confirms(
        self, key: Any, signature: Signature, tensors: list[Any], trace: Trace | None, recording: Recording
    ) -> bool:
        """Whether a new recording repeats the signature's. If not, the signature is dropped."""
        self._drop(key, signature)
        if trace and signature.is_repeated_by(trace, tensors, recording.inputs):
            del self._useless[hash(key)]
            self._signatures.setdefault(key, []).insert(0, signature)
            return True
        if trace and trace.answers != signature.trace.answers:  # The call took another branch.
            self._credit -= 1
            return False
        if signature.run is not None:
            self._tell(
                f"did other work in call {self._calls:,} than its recording does, so its replays since call "
                f"{signature.last_check:,} may have been stale. It depends on something that the guard "
                "cannot see, and has been recorded anew"
            )
        elif trace:
            recording.refuse(
                "did other work in its second call than in its first, for a cause that the guard cannot see"
            )
        return False

    def _keep(self, key: Any, trace: Trace | None, recording: Recording) -> None:
        if recording.unrepeatable:
            self._useless[hash(key)] += 1
        # One unrepeatable call may be setting up, as an optimiser's first step does. Two in a row are not.
        obstacle = recording.recorder.obstacle or (self._useless[hash(key)] > 1 and recording.unrepeatable)
        if obstacle:
            return self._give_up(obstacle)
        note(f"compile of {self._name}", "recorded a signature" if trace else "ran eagerly, to set up")
        if trace is None:
            return None
        if not recording.unrepeatable:
            del self._useless[hash(key)]
        kept = [
            (other, signature) for other, signatures in self._signatures.items() for signature in signatures
        ]
        if len(kept) >= MOST_SIGNATURES:
            self._drop(*min(kept, key=lambda pair: (pair[1].run is not None, pair[1].last_call)))
        self._signatures.setdefault(key, []).append(Signature(trace, recording.inputs, self._calls))

    def _drop(self, key: Any, signature: Signature) -> None:
        others = [other for other in self._signatures.pop(key, []) if other is not signature]
        if others:
            self._signatures[key] = others

    def _climb(self, signature: Signature, recording: Recording, before: SavedState) -> None:
        """Try each backend that is due on the call that has just been made, and keep the best that agrees."""
        if signature.run is None and not signature.ladder:
            signature.ladder, signature.why = backends.ladder(
                signature.trace.program,
                inductor=self._inductor,
                cuda_graph=self._cuda_graph,
                shared=signature.shared,
                may_time=not (is_deterministic() or read_settings(_CUDA).deterministic),
            )
        while self._may_climb(signature):
            backend, is_fault = signature.ladder[0], True
            try:
                if self._passes(backend, signature, recording, before):
                    signature.climb(adopt=True)
                    continue
                signature.failures += 1
                if signature.failures < backend.comparisons:
                    return None
                reason = f"it gave another result when it was replayed as {backend.name}"
            except Declined as error:
                reason, is_fault = str(error), False
            except Exception as error:
                if not is_healthy(gpu_of(signature.trace.program) or _CPU):
                    raise  # A broken device runs nothing more, so the user must see why.
                reason = f"it raised {_summary(error)} when it was replayed as {backend.name}"
                if signature.candidate is None:
                    reason = f"making {backend.name} raised {_summary(error)}"
            signature.climb(adopt=False)
            if backend == backends.GRAPH:
                return self._give_up(f"cannot be replayed: {reason}")
            if signature.run is None:
                signature.ladder, signature.why = [backends.GRAPH], f"{backend.name} could not be made"
            if is_fault and not signature.backend.captured:
                self._tell(f"is replayed as {signature.backend.name}, as {reason}")
            else:
                note(f"compile of {self._name}", f"kept {signature.backend.name}, as {reason}")

    def _passes(
        self, backend: Backend, signature: Signature, recording: Recording, before: SavedState
    ) -> bool:
        """Whether `backend` agrees with the recorded call. It is `Declined` if it does, but gains no time."""
        start, is_new = perf_counter(), signature.candidate is None
        if backend.by_inductor and is_new:
            if missing := backends.missing_compiler(backend):
                raise Declined(missing)
            self._has_built = True
            self._say(f"Compiling {self._name} with Inductor. That may take minutes, and is cached on disk.")
        agrees = signature.compare(backend, recording, before)
        if is_new:
            made = f"made {backend.name} of {len(signature.trace.program.steps):,} operators"
            made += f" in {perf_counter() - start:.1f} s"
            why = signature.run is None and signature.why
            note(f"compile of {self._name}", f"{made}, as {why}" if why else made, advice="" if why else None)
        if agrees and signature.backend.captured:
            present, new = signature.race(recording.inputs, before)
            times = f"{backend.name} took {new * 1e3:.3g} ms against {present * 1e3:.3g} ms"
            if new * _MARGIN > present:
                raise Declined(times)
            note(f"compile of {self._name}", f"replaced {signature.backend.name}, as {times}")
        return agrees

    def _give_up(self, obstacle: str) -> None:
        self._obstacle = obstacle
        self._signatures.clear()
        self._tell(f"ran eagerly, as it {obstacle}")

    def _tell(self, remark: str) -> None:
        is_movable = remark == f"ran eagerly, as it {self._obstacle}" and "cannot be replayed:" not in remark
        advice = "To have it replayed, move what is named above out of the compiled function." * is_movable
        note(f"compile of {self._name}", remark, advice=advice)
        if remark not in self._warned:
            self._warned.add(remark)
            warn_at_user(f"maml.compile: {self._name} {remark}.")


def _why_not_here() -> str | None:
    """Why no call can be recorded or replayed in this thread just now."""
    if not torch_private.can_record():
        return f"cannot be recorded with PyTorch {torch.__version__}"
    if torch_private.transformed() or torch_private.dispatch_modes() or torch.compiler.is_compiling():
        return "was called under a transform, a dispatch mode or torch.compile"
    if torch_private.has_foreign_function_mode() or torch_private.maybe_checkpointing():
        return "was called under a function mode, a checkpoint or hooks for saved tensors"
    return None


def _shape(tensor: Tensor) -> Any:
    return tensor.is_nested or nn.parameter.is_lazy(tensor) or tensor.shape


def _modes() -> tuple[Any, ...]:
    """PyTorch's own settings that a call may depend on."""
    return (
        Policy.current(),
        is_exact(),
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.is_anomaly_enabled(),
        torch.get_default_dtype(),
        torch.get_default_device(),
        *[torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) for device in KNOWN_DEVICES],
        read_settings(_CPU),
        torch.cuda.is_initialized() and torch_private.cuda_flags(),
    )


def _summary(error: Exception) -> str:
    return f"{type(error).__name__} ({one_line(error)[:200]})"
