"""One recording, and the backend that replays it: build that, compare it with the eager call, and run it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from operator import and_, eq
from time import perf_counter
from typing import Any

import torch
from torch import Tensor

from maml import torch_private
from maml.compiling import backends
from maml.compiling.comparison import Effects, SavedState, agree, perturbed
from maml.compiling.cuda_graph import CudaGraph, Moved
from maml.compiling.guard import shares_memory
from maml.compiling.program import Run
from maml.compiling.trace import Recording, Trace
from maml.kernels.layout import KNOWN_DEVICES, extent_of
from maml.kernels.refusals import is_out_of_memory
from maml.state.edits import undoing

# The function itself runs again after this many replays, and then whenever their number has doubled,
# but never before this many times a recording's own time has passed. So checks cost under 2 %.
FIRST_CHECK, _TIME_PER_CHECK = 64, 100
_REFERENCE_RUNS = 4


class Signature:
    """All calls that one `trace` can replay. `call` numbers the recorded one, which had these `inputs`."""

    def __init__(self, trace: Trace, inputs: list[Any], call: int) -> None:
        self.trace, self._addresses = trace, list(map(_address, inputs))
        self._extents = list(map(_extent, inputs))
        #: Whether the program writes to an input that overlaps another.
        self.shared = self._shares_memory(inputs)
        #: The backend that suits the program best, and the reason if that is only the cleaned graph.
        self.best = self.why = ""
        #: The backend that has passed its comparison, and its function.
        self.backend = ""
        self.run: Run | None = None
        #: A function that is built but has not passed yet, and how often it has failed.
        self.candidate: Run | None = None
        self.failures = 0
        #: All replays, and those in a row with no other call between them.
        self.replays = self.streak = 0
        self.last_call = self.last_check = call
        self._next_check, self._quiet_until = FIRST_CHECK, 0.0

    def gather(self, arguments: list[Tensor]) -> list[Any] | str:
        """The guard's tensors if this signature fits the call, or else a text that says what differs."""
        tensors = self.trace.guard.gather(arguments)
        if isinstance(tensors, str):
            return tensors
        if self._shares_memory(self.trace.inputs(tensors)) != self.shared:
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
        may_fail = trace.assumed or (trace.catches and self.backend != backends.CUDA_GRAPH)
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

    def compare(self, backend: str, recording: Recording, before: SavedState) -> bool:
        """Replay the recorded call from the state `before` it, and adopt `backend` if both agree.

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
            self.candidate = self.candidate or self._build(backend, inputs)
            with replaying():
                replayed = effects_of(self.candidate)
                return not after.random.has_moved() and agree(replayed, eager, program, references)

        if not undoing(lambda: _restore(after), agrees):
            self.failures += 1
            return False
        self.backend, self.run, self.candidate, self.failures = backend, self.candidate, None, 0
        return True

    def settle_for_graph(self, why: str) -> None:
        self.best, self.why, self.candidate, self.failures = backends.GRAPH, why, None, 0

    def _effects(self, outputs: list[Tensor], after: SavedState, before: SavedState) -> Effects:
        results, stored = self.trace.results, self.trace.results + len(self.trace.stores)
        return [outputs[:results], outputs[results:stored], after.changes_since(before)]

    def _build(self, backend: str, inputs: list[Any]) -> Run:
        program = self.trace.program
        if backend == backends.INDUCTOR:
            with replaying(below_autograd=False):
                return backends.by_inductor(program, inputs)
        if backend == backends.CUDA_GRAPH:
            unmoved = map(eq, map(_address, inputs), self._addresses)
            with replaying():
                return CudaGraph(program, inputs, list(map(and_, unmoved, self.trace.held)))
        return backends.as_graph(program)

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
