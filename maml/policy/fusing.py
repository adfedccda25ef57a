"""Have Inductor fuse a formula's derivative once it recurs, and compare the code before its first use."""

import math
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from maml import torch_private
from maml.errors import one_line
from maml.kernels.comparison import Fault, Tolerance, compare, is_capturing, random_like
from maml.kernels.kernel import announce_compiling, off_the_clock
from maml.kernels.refusals import is_healthy
from maml.ops.context import own_hooks, without_autocast
from maml.policy.library_call import current_call
from maml.policy.router import Router

# A build takes seconds. So a derivative must be met by this many calls of the library, or this often in all.
LIBRARY_CALLS = 3
CALLS = 100
# On a CPU it must also have been through this many elements, which takes about as long as a build.
ELEMENTS_ON_A_CPU = 2**30
# Code is built for fixed sizes, and sequences may come in any number of lengths.
MOST_BUILDS = 48
_MOST_ENTRIES = 1024
_TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4}
_OPTIONS = {"compile_threads": 1, "size_asserts": False, "triton.cudagraphs": False}

Tensors = Sequence[Tensor | None]
Derivative = Callable[..., Tensors]
# A tensor's size, strides and dtype.
_Layouts = tuple[tuple[Any, ...] | None, ...]


@dataclass(slots=True)
class _Entry:
    calls: int = 0
    library_calls: int = 0
    last_met_in: object | None = None
    elements: int = 0
    code: Derivative | None = None
    #: The report's words, once the choice is final.
    remark: str | None = None


class Fuser:
    """A policy's compiled derivatives."""

    def __init__(self, router: Router) -> None:
        self._note, self._builds, self._lock = router.note, 0, threading.Lock()
        self._may_build = router.route in ("auto", "native") and not router.deterministic
        self._entries: dict[Any, _Entry] = {}

    def fused(self, name: str, plain: Derivative, tensors: Tensors, elements: int) -> Derivative:
        """What to call for `plain`, on tensors with these layouts."""
        assert tensors[0] is not None
        device, recorded = tensors[0].device, torch_private.recording_mode() is not None
        # On a CPU, `maml.compile` hands the whole step to Inductor. Other modes must see the operators.
        visible = torch_private.is_eager() or (
            recorded and device.type == "cuda" and len(torch_private.dispatch_modes()) == 1
        )
        if not visible or not torch_private.have_plain_memory(*tensors):
            return plain
        # A deterministic run's rounding may not depend on what ran before.
        if not self._may_build or torch.are_deterministic_algorithms_enabled():
            return plain
        layouts = _layouts(tensors)
        entry = self._entry((plain, layouts, device))
        if (
            entry.remark is None
            and (_recurs(entry, device, elements) or recorded)
            and not is_capturing(device)
        ):
            with torch_private.untraced(), _unfollowed() if recorded else nullcontext():
                self._settle(entry, name, plain, layouts, device)
        if entry.remark is not None:
            self._note(name, entry.remark)
        return plain if entry.code is None else partial(torch_private.as_one_step, entry.code)

    def _entry(self, key: Any) -> _Entry:
        entry = self._entries.get(key)
        if entry is None:
            if len(self._entries) >= _MOST_ENTRIES:
                self._entries = {key: old for key, old in self._entries.copy().items() if old.code}
            entry = self._entries[key] = _Entry()
        return entry

    def _settle(
        self, entry: _Entry, name: str, plain: Derivative, layouts: _Layouts, device: torch.device
    ) -> None:
        with self._lock, off_the_clock(), torch_private.unintercepted(), without_autocast(device):
            if self._builds >= MOST_BUILDS:
                entry.remark = f"not fused, as {MOST_BUILDS} other shapes have been"
            if entry.remark is not None:
                return
            self._builds += 1
            try:
                code, fault = _build(plain, layouts, device)
            except Exception as error:
                if not is_healthy(device):
                    raise
                entry.remark = f"not fused: {one_line(error)[:200] or type(error).__name__}"
                return
            if fault is None:
                entry.code, entry.remark = code, "fused by Inductor"
            else:
                entry.remark = "not fused, as Inductor's code was dropped"
                self._note(name, f"dropped Inductor's code, as it {fault.words}", warn=True)


@contextmanager
def _unfollowed() -> Iterator[None]:
    """`maml.compile` follows each Python call as it records, and a build makes millions."""
    trace, profile = sys.gettrace(), sys.getprofile()
    try:
        sys.settrace(None)
        sys.setprofile(None)
        yield
    finally:
        sys.setprofile(profile)
        sys.settrace(trace)


def _layouts(tensors: Tensors) -> _Layouts:
    return tuple(None if t is None else (t.shape, t.stride(), t.dtype) for t in tensors)


def _recurs(entry: _Entry, device: torch.device, elements: int) -> bool:
    """Count a call, and say whether a build is due."""
    call = current_call()
    entry.library_calls += call is not None and call is not entry.last_met_in
    entry.calls, entry.elements, entry.last_met_in = entry.calls + 1, entry.elements + elements, call
    if device.type == "cpu" and entry.elements < ELEMENTS_ON_A_CPU:
        return False
    return entry.library_calls >= LIBRARY_CALLS or entry.calls >= CALLS


@torch.no_grad()
def _build(plain: Derivative, layouts: _Layouts, device: torch.device) -> tuple[Derivative, Fault | None]:
    """Inductor's code for tensors of these layouts, and what is wrong with it."""
    on_cpu = device.type == "cpu"
    if not (torch_private.has_cpp_compiler() if on_cpu else torch_private.has_triton()):
        raise RuntimeError("Inductor finds no C++ compiler" if on_cpu else "Inductor finds no working Triton")
    announce_compiling("CPU" if on_cpu else "GPU")
    # A real call's operands may be zeros, or one tensor twice, which a trace would take for granted.
    generator = torch.Generator(device).manual_seed(0)
    examples: list[Any] = [
        layout and random_like(torch.empty_strided(*layout[:2], dtype=layout[2], device="meta"), generator, 3)
        for layout in layouts
    ]
    expected = plain(*examples)
    absent = [result is None for result in expected]

    def on_tensors(*tensors: Tensor) -> list[Tensor]:
        return _present(plain(*_spread(tensors, [layout is None for layout in layouts])))

    # On a GPU, Triton's cache spares most of a later build, and the code is called through fewer wrappers.
    options = _OPTIONS | {"fx_graph_cache": on_cpu}
    # Inductor differentiates patterns of its own, which a checkpoint's hooks must not see.
    with torch.cuda.device(-1 if on_cpu else device), own_hooks():
        graph = torch_private.trace_operators(on_tensors, _present(examples))
        compiled = torch_private.run_inductor(graph, _present(examples), options)

    def code(*tensors: Tensor | None) -> Tensors:
        if _layouts(tensors) != layouts:  # A replay may have dropped a copy, and the code checks nothing.
            return plain(*tensors)
        return _spread(compiled(*[t.detach() for t in tensors if t is not None]), absent)

    tolerance = max(_TOLERANCES.get(t.dtype, 2e-2) for t in _present(examples) if t.is_floating_point())
    fault = compare(
        lambda: (_present(code(*examples)), _present(expected)),
        "the formula",
        device,
        Tolerance(tolerance, math.inf),
    )
    return code, fault


def _present(tensors: Tensors) -> list[Tensor]:
    return [tensor for tensor in tensors if tensor is not None]


def _spread(tensors: Sequence[Tensor], absent: list[bool]) -> Tensors:
    rest = iter(tensors)
    return [None if missing else next(rest) for missing in absent]
