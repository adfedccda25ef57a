"""The life of a signature: its first call is recorded, its second is compared, and the rest are replayed.

Until a replay has proved itself, the function itself runs, exactly once for each call.
"""

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from operator import and_, eq
from time import perf_counter
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from maml import torch_private
from maml.compiling import backends
from maml.compiling.comparison import Reach, State, agree
from maml.compiling.structure import Form, is_more_than_data, take_apart
from maml.compiling.surroundings import Unwatched
from maml.compiling.trace import Recording, Trace
from maml.errors import UserError, one_line
from maml.kernels.layout import KNOWN_DEVICES
from maml.kernels.refusals import is_out_of_memory
from maml.kernels.settings import float32_precisions, read_settings
from maml.policy.borrowing import borrowing
from maml.policy.custody import Turn, undoing
from maml.policy.ledger import warn_at_user
from maml.policy.policy import Policy, note
from maml.validation import check_choice

P = ParamSpec("P")
T = TypeVar("T")

MOST_SIGNATURES = 16
_CPU, _CUDA = torch.device("cpu"), torch.device("cuda")


def compile(fn: Callable[P, T], *, backend: str = "auto") -> Callable[P, T]:
    """Speed up a function that differentiates twice, by recording its operators and replaying them.

    The first two calls run `fn` itself, and later calls are replayed without Python or autograd. A call with
    other shapes, modes or Python values is recorded anew, up to 16 times. If `fn` cannot be replayed, as when
    it calls `item()`, it runs eagerly and a `PolicyWarning` says why.

    Args:
        fn: Any function of tensors, modules and plain values. It runs under `Policy.current()`, and must
            call `backward()` or `autograd.grad` itself.
        backend: "auto" uses a CUDA graph on a GPU, and Inductor where that pays on a CPU. "graph" replays
            the recorded operators as they are, which needs no compiler and no waiting.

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


@dataclass(eq=False)
class _Signature:
    trace: Trace
    reach: Reach
    #: Where each input lay in the first call.
    addresses: list[int]
    #: Both are set once a replay has been compared.
    run: backends.Run | None = None
    backend: str = ""


class Compiled(Unwatched):
    """`say` shows a line to the user. The flags say which backends may be used beside the cleaned graph."""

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
        # By the arguments' form and the modes. The latest to be proven comes first, and the unproven last.
        self._signatures: dict[Any, list[_Signature]] = {}
        self._recorded = 0
        self._was_setting_up = False
        self._obstacle: str | None = None
        self._warned: set[str] = set()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._obstacle:
            return self._eagerly(self._obstacle, args, kwargs)
        if torch_private.listener() is not None:  # It becomes part of the function that is being recorded.
            return self._function(*args, **kwargs)
        if not torch_private.can_listen():
            return self._eagerly(f"cannot be recorded with PyTorch {torch.__version__}", args, kwargs)
        if torch_private.transformed() or torch_private.dispatch_modes() or torch.compiler.is_compiling():
            return self._eagerly(
                "was called under a transform, a dispatch mode or torch.compile", args, kwargs
            )
        with torch_private.unintercepted():
            arguments: list[Tensor] = []
            form = take_apart((args, kwargs), arguments, is_more_than_data)
            key, novelty, unproven = (form, _modes()), "a Python argument or a mode", None
            for signature in self._signatures.get(key, []).copy():
                with Turn(signature.trace.modules):
                    tensors = signature.trace.guard.gather(arguments)
                    if isinstance(tensors, str):
                        novelty = tensors
                    elif signature.run is None:
                        unproven = signature, signature.trace.inputs(tensors)
                        break
                    elif (outputs := _replay(signature, tensors)) is not None:
                        note(f"compile of {self._name}", f"replayed {signature.backend}")
                        return signature.trace.finish(tensors, outputs)
                    else:
                        novelty = "a value that the library takes a shortcut for, or a tensor's address"
        if unproven is None and self._recorded >= MOST_SIGNATURES:
            limit = f"has been recorded for {MOST_SIGNATURES} signatures, and now {novelty} has changed again"
            return self._eagerly(f"{limit}. Pass numbers that vary as tensors", args, kwargs)
        if sys.getprofile() is not None:
            return self._eagerly("cannot be recorded while a Python profiler runs", args, kwargs)
        with borrowing():
            return self._record(key, arguments, unproven, args, kwargs)

    def _eagerly(self, reason: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._tell(f"ran eagerly, as it {reason}")
        with borrowing(), Policy.current():
            return self._function(*args, **kwargs)

    def _record(
        self,
        key: tuple[Form, Any],
        arguments: list[Tensor],
        unproven: tuple[_Signature, list[Any]] | None,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        with _replaying():
            before = unproven and State(unproven[0].reach, unproven[1])
            recording = Recording(self._function, key[0], arguments)
        with Policy.current(), recording.watching():
            result = self._function(*args, **kwargs)
        with torch_private.unintercepted():
            afterwards: list[Tensor] = []
            if take_apart((args, kwargs), afterwards, is_more_than_data) != key[0] or any(
                ours is not theirs for ours, theirs in zip(arguments, afterwards, strict=True)
            ):
                recording.recorder.refuse("changes a list, a dict or a dataclass that it is given")
            trace = recording.trace(result)
            # A first call may be setting up, as an optimiser does. A second one in a row is not.
            if recording.changed and self._was_setting_up:
                recording.recorder.refuse(
                    f"changes {recording.changed} in each call, which a replay would not"
                )
            self._was_setting_up = bool(recording.changed)
            if unproven and not (trace and trace.answers == unproven[0].trace.answers):
                self._signatures[key].remove(unproven[0])
                unproven = None
            if obstacle := recording.recorder.obstacle:
                self._give_up(obstacle)
            elif trace and unproven and before:
                self._signatures[key].remove(unproven[0])
                self._signatures[key].insert(0, unproven[0])
                self._prove(*unproven, before, trace, recording)
            else:
                self._keep(key, trace, recording)
        return result

    def _keep(self, key: Any, trace: Trace | None, recording: Recording) -> None:
        self._recorded += 1
        note(f"compile of {self._name}", "recorded a signature" if trace else "ran eagerly, to set up")
        if trace:
            addresses = list(map(_address, recording.inputs))
            self._signatures.setdefault(key, []).append(_Signature(trace, Reach(trace.program), addresses))

    def _prove(
        self, signature: _Signature, inputs: list[Any], before: State, again: Trace, recording: Recording
    ) -> None:
        """Replay the call that has just been made, from the state `before` it, and leave no trace of that."""
        trace, read = signature.trace, recording.inputs
        same_tensors = len(inputs) == len(read) and all(
            ours is theirs or type(source) is not int
            for source, ours, theirs in zip(trace.sources, inputs, read, strict=True)
        )
        if not (same_tensors and trace.repeats(again)):
            return self._give_up(
                "did other work in its second call than in its first, so it depends on something outside "
                "PyTorch, such as an iterator"
            )
        with _replaying():
            after, expected = State(signature.reach, inputs), [tensor.clone() for tensor in recording.outputs]
        backend = backends.GRAPH

        def compare() -> backends.Run | None:
            nonlocal backend
            backend, run = self._build(signature, inputs)
            with _replaying():
                before.restore()
                outputs = run(*inputs)
                changes = State(signature.reach, inputs).changes_since(before)
                groups = (slice(trace.results), slice(trace.results, len(expected)))
                right = (
                    all(agree(outputs[group], expected[group], trace.program) for group in groups)
                    and agree(changes, after.changes_since(before), trace.program)
                    and not after.random.has_moved()
                )
            return run if right else None

        def put_back() -> None:
            with _replaying():
                after.restore()

        try:
            signature.run = undoing(put_back, compare)
        except Exception as error:
            return self._give_up(f"raised {_summary(error)} when it was replayed as {backend}")
        signature.backend = backend
        if signature.run is None:
            self._give_up(f"gave another result when it was replayed as {backend}")

    def _build(self, signature: _Signature, inputs: list[Any]) -> tuple[str, backends.Run]:
        program, start = signature.trace.program, perf_counter()
        backend, why = backends.choose(program, inductor=self._inductor, cuda_graph=self._cuda_graph)
        run: backends.Run | None = None
        try:
            if backend == backends.INDUCTOR:
                self._say(
                    f"Compiling {self._name} with Inductor. That may take minutes, and is cached on disk."
                )
                with _replaying(below_autograd=False):
                    run = backends.by_inductor(program, inputs)
            elif backend == backends.CUDA_GRAPH:
                unmoved = map(eq, map(_address, inputs), signature.addresses)
                settled = list(map(and_, unmoved, signature.trace.held))
                with _replaying():
                    run = backends.CudaGraph(program, inputs, settled)
        except Exception as error:
            self._tell(f"is replayed as {backends.GRAPH}, as making {backend} raised {_summary(error)}")
            backend, why = backends.GRAPH, f"{backend} could not be made"
        run = run or backends.as_graph(program)
        made = f"made {backend} of {len(program.steps):,} operators in {perf_counter() - start:.1f} s"
        note(f"compile of {self._name}", f"{made}, as {why}" if why else made)
        return backend, run

    def _give_up(self, obstacle: str) -> None:
        self._obstacle = obstacle
        self._signatures.clear()
        self._tell(f"ran eagerly, as it {obstacle}")

    def _tell(self, remark: str) -> None:
        note(f"compile of {self._name}", remark)
        if remark not in self._warned:
            self._warned.add(remark)
            warn_at_user(f"maml.compile: {self._name} {remark}.")


def _replay(signature: _Signature, tensors: list[Any]) -> Any:
    """The outputs, or None if the signature no longer holds. Then nothing has changed."""
    trace, inputs = signature.trace, signature.trace.inputs(tensors)
    assert signature.run is not None
    with _replaying():
        before = State(signature.reach, inputs) if trace.assumed else None
        try:
            outputs = signature.run(*inputs)
        except backends.Moved:
            return None
        except (RuntimeError, IndexError) as error:
            if before is None or is_out_of_memory(error):
                raise
            # The recorded branch may be closed to these values. If not, the call itself will raise.
            before.restore()
            return None
        if before is None or trace.holds(outputs):
            return outputs
        before.restore()
        return None


@contextmanager
def _replaying(*, below_autograd: bool = True) -> Iterator[None]:
    """A program holds its casts and its backward passes already."""
    with ExitStack() as stack:
        if torch.is_inference_mode_enabled():
            stack.enter_context(torch.inference_mode(False))
        for device in filter(torch.is_autocast_enabled, KNOWN_DEVICES):
            stack.enter_context(torch.autocast(device, enabled=False))
        with (
            torch.no_grad(),
            torch_private.unintercepted(),
            torch_private.below_autograd() if below_autograd else nullcontext(),
        ):
            yield


def _modes() -> tuple[Any, ...]:
    """PyTorch's own settings that a call may depend on."""
    devices = (_CPU, _CUDA) if torch.cuda.is_initialized() else (_CPU,)
    return (
        Policy.current(),
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.get_default_dtype(),
        torch.get_default_device(),
        *(torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) for device in KNOWN_DEVICES),
        *map(read_settings, devices),
        *map(float32_precisions, devices[1:]),
    )


def _address(thing: Any) -> int:
    return thing.data_ptr() if isinstance(thing, Tensor) else 0


def _summary(error: Exception) -> str:
    return f"{type(error).__name__} ({one_line(error)[:200]})"
