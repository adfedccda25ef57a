"""One recording, and the backend that replays it: build that, compare it with the eager call, and run it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from operator import and_, eq
from time import perf_counter
from typing import Any

import torch
from torch import Tensor

from maml import torch_private
from maml.compiling import backends
from maml.compiling.backends import Backend
from maml.compiling.comparison import Effects, SavedState, agree, perturbed
from maml.compiling.cuda_graph import CudaGraph, Moved, gpu_of
from maml.compiling.guard import shares_memory
from maml.compiling.program import Run
from maml.compiling.trace import Recording, Trace
from maml.kernels.layout import KNOWN_DEVICES, extent_of
from maml.kernels.refusals import is_out_of_memory
from maml.randomness import RandomState
from maml.state.edits import undoing

# The function itself runs again after this many replays, and then whenever their number has doubled,
# but never before this many times a recording's own time has passed. So checks cost under 2 %.
FIRST_CHECK, _TIME_PER_CHECK = 64, 100
_REFERENCE_RUNS, _TIMED_RUNS = 4, 7


class Signature:
    """All calls that one `trace` can replay. `call` numbers the recorded one, which had these `inputs`."""

    def __init__(self, trace: Trace, inputs: list[Any], call: int) -> None:
        self.trace, self._addresses = trace, list(map(_address, inputs))
        self._extents = list(map(_extent, inputs))
        #: Whether the program writes to an input that overlaps another.
        self.shared = self._shares_memory(inputs)
        #: The backends that are still to be tried, and why there are not more.
        self.ladder: list[Backend] = []
        self.why = ""
        #: The backend that has passed its comparison, and its function.
        self.backend = backends.GRAPH
        self.run: Run | None = None
        #: The function of the ladder's next backend, once it is built, and how often it has failed.
        self.candidate: Run | None = None
        self.failures = 0
        #: All replays, and those in a row with no other call between them.
        self.replays = self.streak = 0
        self.last_call = self.last_check = call
        self.start = perf_counter()
        self._next_check, self._quiet_until = FIRST_CHECK, 0.0

    def gather(self, arguments: list[Tensor]) -> list[Any] | str:
        """The guard's tensors if this signature fits the call, or else a text that says what differs."""
        tensors = self.trace.guard.gather(arguments)
        if isinstance(tensors, str):
            return tensors
        if self.trace.program.written and self._shares_memory(self.trace.inputs(tensors)) != self.shared:
            return "the memory that tensors share"
        if self.trace.branches:
            with replaying():
                if not self.trace.takes_same_branches(tensors):
                    return "the way that a branch on a mask takes"
        return tensors

    def replay(self, tensors: list[Any]) -> Sequence[Tensor] | None:
        """The outputs. If a guard on values fails, the replay is undone and the result is None."""
        trace, inputs = self.trace, self.trace.inputs(tensors)
        assert self.run is not None
        # A CUDA graph raises no error that the function could have caught.
        may_fail = trace.assumed or (trace.catches and not self.backend.captured)
        with replaying():
            before = SavedState(trace.program, inputs) if may_fail else None
            try:
                outputs = self.run(*inputs)
            except Moved:
                return None
            except (RuntimeError, IndexError, ValueError) as error:
                if before is None or (is_out_of_memory(error) and not trace.catches):
                    raise
                # Run eagerly, the function either takes another branch or raises the error itself.
                before.restore()
                return None
            if before is None or trace.holds(outputs):
                return outputs
            before.restore()
            return None

    def replay_from(self, before: SavedState, tensors: list[Any]) -> Sequence[Tensor] | None:
        """Undo the eager call that started from `before`, and replay it. On None, the eager effects stay."""
        outputs = None
        with replaying():
            after = SavedState(self.trace.program, self.trace.inputs(tensors))

        def rewound() -> None:
            nonlocal outputs
            _restore(before)
            outputs = self.replay(tensors)

        undoing(lambda: _restore(after) if outputs is None else None, rewound)
        return outputs

    def count_replay(self, call: int) -> None:
        self.streak = self.streak + 1 if call == self.last_call + 1 else 1
        self.replays, self.last_call = self.replays + 1, call

    def needs_check(self) -> bool:
        return self.replays >= self._next_check and perf_counter() >= self._quiet_until

    def checked(self, call: int, seconds: float) -> None:
        """Note that a new recording, which took `seconds`, matched the trace, and schedule the next one."""
        self.last_check, self.last_call = call, max(self.last_call, call - 1)
        self._next_check = max(FIRST_CHECK, 2 * self.replays)
        self._quiet_until = perf_counter() + _TIME_PER_CHECK * seconds

    def is_repeated_by(self, again: Trace, tensors: list[Any], read: list[Any]) -> bool:
        """Whether `again`, which `read` these inputs, did the work that a replay would have done."""
        trace, inputs = self.trace, self.trace.inputs(tensors)
        return (
            len(inputs) == len(read)
            and all(
                ours is theirs or type(source) is not int
                for source, ours, theirs in zip(trace.sources, inputs, read, strict=True)
            )
            and trace.repeats(again)
        )

    def compare(self, backend: Backend, recording: Recording, before: SavedState) -> bool:
        """Whether `backend`, replayed from the state `before` the recorded call, agrees with that call.

        The eager call's effects are put back afterwards.
        """
        program, inputs = self.trace.program, recording.inputs
        with replaying():
            after = SavedState(program, inputs)
            eager = self._effects([tensor.clone() for tensor in recording.outputs], after, before)

        def effects_of(run: Run, generator: torch.Generator | None = None) -> Effects:
            before.restore()
            given = inputs if generator is None or self.shared else perturbed(inputs, generator)
            start = SavedState(program, given)
            outputs = [tensor.clone() for tensor in run(*given)]
            return self._effects(outputs, SavedState(program, given), start)

        def references() -> list[Effects]:
            graph, generator = backends.as_graph(program), torch.Generator().manual_seed(self.failures)
            return [effects_of(graph, generator) for _ in range(_REFERENCE_RUNS)]

        def agrees() -> bool:
            if self.candidate is None:
                _restore(before)  # A capture runs the program, which may not be valid for a second step.
                # Inductor times kernels on random operands, also for a program that draws nothing.
                with RandomState(filter(None, [gpu_of(program)])):
                    self.candidate = self._build(backend, inputs)
            with replaying():
                replayed = effects_of(self.candidate)
                return not after.random.has_moved() and agree(replayed, eager, program, references)

        return undoing(lambda: _restore(after), agrees)

    def race(self, inputs: list[Any], before: SavedState) -> tuple[float, float]:
        """The best seconds of a replay on the GPU, now and by the candidate. Each starts from `before`."""
        program, present, candidate = self.trace.program, self.run, self.candidate
        assert present is not None
        assert candidate is not None
        stream = torch.cuda.current_stream(gpu_of(program))

        def seconds(run: Run) -> float:
            before.restore()
            stream.synchronize()
            start = perf_counter()  # The host's clock, as a graph with branches takes longer to launch.
            run(*inputs)
            stream.synchronize()
            return perf_counter() - start

        with replaying():
            after = SavedState(program, inputs)
            rounds = undoing(
                after.restore, lambda: [(seconds(present), seconds(candidate)) for _ in range(_TIMED_RUNS)]
            )
        return min(first for first, _ in rounds), min(second for _, second in rounds)

    def climb(self, *, adopt: bool) -> None:
        """Take the next backend off the ladder. Whichever function is not kept gives up its memory."""
        backend, candidate, self.candidate, self.failures = self.ladder.pop(0), self.candidate, None, 0
        if adopt:
            self.backend, self.run = backend, candidate

    def _effects(self, outputs: list[Tensor], after: SavedState, before: SavedState) -> Effects:
        results, stored = self.trace.results, self.trace.results + len(self.trace.stores)
        return [outputs[:results], outputs[results:stored], after.changes_since(before)]

    def _build(self, backend: Backend, inputs: list[Any]) -> Run:
        program, build = self.trace.program, partial(backends.as_function, backend)
        with replaying(below_autograd=False):  # Inductor's tracing needs autograd's keys.
            if not backend.captured:
                return build(program, inputs)
            unmoved = map(eq, map(_address, inputs), self._addresses)
            graph = CudaGraph(program, inputs, list(map(and_, unmoved, self.trace.held)), build)
        with replaying():
            graph.capture(inputs, may_wait=self.run is None)
        return graph

    def _shares_memory(self, inputs: list[Any]) -> bool:
        written = self.trace.program.written
        return bool(written) and shares_memory(inputs, self._extents, written)


@contextmanager
def replaying(*, below_autograd: bool = True) -> Iterator[None]:
    """Switch off autograd, autocast and the policy: a program holds its casts and backward passes already."""
    # The rare cases recurse, as an `ExitStack` would slow every replay.
    if torch.is_inference_mode_enabled():
        with torch.inference_mode(False), replaying(below_autograd=below_autograd):
            yield
    elif device := next(filter(torch.is_autocast_enabled, KNOWN_DEVICES), None):
        with torch.autocast(device, enabled=False), replaying(below_autograd=below_autograd):
            yield
    else:
        skipping = torch_private.below_autograd if below_autograd else nullcontext
        with torch.no_grad(), torch_private.unintercepted(), skipping():
            yield


def _restore(state: SavedState) -> None:
    with replaying():
        state.restore()


def _address(thing: Any) -> int:
    return thing.data_ptr() if isinstance(thing, Tensor) else 0


def _extent(thing: Any) -> int:
    """The bytes from a tensor's first element to the end of its last."""
    if not (isinstance(thing, Tensor) and thing.numel()):
        return 0
    return extent_of(thing) * thing.element_size()
