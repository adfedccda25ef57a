"""Choose between ATen's kernels and the vectorised loops for each shape of a batch norm.

Norms follow the convolutions: they are candidates once a vectorised convolution has been measured fastest,
or has come with a plan, and in a call that is being compiled.
Until then nothing has shown that compiling them would pay.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache
from time import perf_counter

import torch
from torch import Tensor

from maml.errors import one_line
from maml.kernels.routes import VECTORISED, Kernel
from maml.kernels.vectorised import launch
from maml.kernels.vectorised.norm import Block
from maml.policy.ledger import Ledger
from maml.policy.library_call import current_call
from maml.policy.tuning import describe_times
from maml.torch_private import listener, maybe_checkpointing, untraced

_CALLS_BEFORE_MEASURING = 20
_ROUNDS = 3
_MOST_SHAPES = 512
# The trial stops at the first derivative. For the second, ATen makes some 40 calls and the loops make 3.
_HEAD_START = 1.5
_TOLERANCES = {torch.float32: 1e-3, torch.float64: 1e-9}


@dataclass
class _Choice:
    calls: int = 0
    met_in: object | None = field(default_factory=current_call)
    vectorised: bool = False
    # For the report, once it is measured.
    remark: str | None = None


class NormChoices:
    def __init__(self, ledger: Ledger, route: str) -> None:
        self._ledger, self._automatic = ledger, route == "auto"
        self._forced = self.are_candidates = route == "native"
        self._choice = lru_cache(_MOST_SHAPES)(lambda block, threads: _Choice())

    def follow(self, convolution: Kernel) -> None:
        self.are_candidates |= convolution is VECTORISED

    def vectorises(
        self, block: Block, trial: Callable[[bool], Tensor], operands: tuple[Tensor, ...], deterministic: bool
    ) -> bool:
        choice, recurs = self._choice(block, torch.get_num_threads()), listener() is not None
        choice.calls += 1
        deterministic = deterministic or torch.are_deterministic_algorithms_enabled()
        # A call that is being compiled must do the same the next time, so it cannot wait to be one.
        if not (self.are_candidates or (recurs and self._automatic and not deterministic)):
            return False
        with untraced():
            # A checkpoint expects the same saved tensors when it recomputes, and the two ways save others.
            hooked = maybe_checkpointing() and "a checkpoint or a hook may be watching what it saves"
            if obstacle := launch.obstacle(*operands) or hooked:
                self._ledger.note("batch_norm", f"on ATen's kernels, as {obstacle}")
                return False
            if self._forced or deterministic:
                self._ledger.note("batch_norm", launch.description())
                return True
            recurs |= choice.calls >= _CALLS_BEFORE_MEASURING or current_call() is not choice.met_in
            if choice.remark is None and recurs:
                choice.vectorised, choice.remark = _measure(trial, _TOLERANCES[block.dtype])
        if choice.remark is not None:
            self._ledger.note(str(block), choice.remark)
        return choice.vectorised


def _measure(trial: Callable[[bool], Tensor], tolerance: float) -> tuple[bool, str | None]:
    best = {"ATen": float("inf"), "vectorised": float("inf")}
    try:
        theirs, ours = trial(False), trial(True)
        if not theirs.isfinite().all():  # Kernels cannot be told apart on those.
            return False, None
        if not float((theirs - ours).abs_().amax()) <= tolerance * float(theirs.abs().amax()):
            return False, "on ATen's kernels, as the vectorised loops gave other numbers"
        del theirs, ours
        for name in [*best] * _ROUNDS:
            start = perf_counter()
            trial(name == "vectorised")
            best[name] = min(best[name], (perf_counter() - start) * 1e3)
    except (MemoryError, RuntimeError) as error:  # A trial is optional.
        return False, f"on ATen's kernels, as measuring failed: {one_line(error)[:120]}"
    wins = best["vectorised"] < _HEAD_START * best["ATen"]
    return wins, f"{launch.description() if wins else 'ATen'}, measured: {describe_times(best)}"
