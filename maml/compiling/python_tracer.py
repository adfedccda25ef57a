"""Follow a call's Python code as it runs: the names that each line reads, and the C functions it calls."""

import gc
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import resolve_name
from traceback import walk_stack
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor, nn

from maml import torch_private
from maml.compiling import trust
from maml.compiling.bytecode import ATTRIBUTES_WHOLE, Line, Variable, lines_of, may_catch
from maml.compiling.python_state import GuardedState, has_dict
from maml.compiling.structure import is_constant
from maml.compiling.trust import Origin, origin_of
from maml.errors import one_line
from maml.observing import observing
from maml.state.edits import ABSENT
from maml.trees import tree_flatten

# The module whose frames call the user's function.
_CALLER = "maml.compiling.compiled"
# Methods that the recorder does not see, and that a replay cannot skip even if a library calls them.
_UNSEEN = {
    **{name: (Tensor, f"reads a tensor's values in Python, with {name}()") for name in ("tolist", "numpy")},
    **dict.fromkeys(("manual_seed", "seed"), (torch.Generator, "seeds a random generator")),
}
_CONSTRUCTORS = {torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor, Tensor.new}
_CONVERSIONS = {Tensor.__float__, Tensor.__int__, Tensor.__index__, Tensor.__complex__, Tensor.__bool__}
# Advice for when PyTorch's own code reads a tensor's value, by the start of its module's name.
_ADVICE = {
    "torch.optim.": "in the optimiser: make that with fused=True, or step it outside the function",
    "torch.distributions.": "in a distribution: make that with validate_args=False",
    "torch.nn.modules.transformer": "in a transformer: say whether its mask is causal, with is_causal=",
}


class PythonTracer:
    """Tells `state` what the call reads, and `refuse` of each effect that a replay would not have.

    `unchecked` names attributes of the arguments that no guard checks, so that the call must not read them.
    """

    def __init__(self, state: GuardedState, refuse: Callable[[str], None], unchecked: set[str]) -> None:
        self._state, self._refuse, self._unchecked = state, refuse, unchecked
        #: Whether the user's code could catch an operator's error, and go another way.
        self.catches = False
        #: The functions by which the user's code read PyTorch's settings.
        self.getters: dict[Any, None] = {}
        # By `id`: all code that has run, and the library code among it, which need not be followed twice.
        self._codes: dict[int, CodeType] = {}
        self._finished: set[int] = set()
        self._lines: set[tuple[int, int, int]] = set()
        self._on_line = self._line  # Bound once, so that `frame.f_trace is` it for the user's frames.

    @contextmanager
    def tracing(self) -> Iterator[None]:
        """Follow this thread. No profiler may be running, and a debugger or coverage tool is paused."""
        collecting, paused = gc.isenabled(), sys.gettrace()
        try:
            gc.disable()  # A collection runs other people's callbacks, which are no part of the call.
            # A GPU's backward pass would run the user's hooks on a thread that is not traced.
            with torch.autograd.set_multithreading_enabled(False), observing(self._torch_function):
                sys.setprofile(self._c_call)
                sys.settrace(self._call)
                yield
        finally:
            sys.settrace(paused)
            sys.setprofile(None)
            if collecting:
                gc.enable()

    def _call(self, frame: FrameType, event: str, argument: Any) -> Any:
        if id(code := frame.f_code) in self._finished:
            return None
        home, caller = frame.f_globals.get("__name__") or "", frame.f_back
        origin = origin_of(home)
        is_ours = home.startswith("maml.compiling.")
        # Python code inside an operator runs in a replay too, and `untraced` code is meant to be skipped.
        if not (is_ours or torch_private.is_recording()):
            return None
        if torch_private.starts_control_flow(frame):
            return self._suspend_recording(frame)
        if origin is Origin.LIBRARY:
            self._finished.add(id(code))
        elif origin is Origin.HELPER and caller is not None:
            called_by_user = caller.f_trace is self._on_line or caller.f_globals.get("__name__") == _CALLER
            origin = Origin.USER if called_by_user else Origin.LIBRARY
        is_new, self._codes[id(code)] = id(code) not in self._codes, code
        # Special methods may name an unchecked attribute, as a mapping's `__getitem__` runs in every call.
        if not (is_ours or self._unchecked.isdisjoint(code.co_names) or code.co_name.startswith("__")):
            self._refuse(f"reads more of a mapping than its tensors, with {code.co_name}")
        if origin is Origin.USER:
            self.catches = self.catches or may_catch(code)
            self._state.read_defaults(code)
            return self._on_line
        if is_new and not is_ours:
            self._state.read_names("library", code.co_names)
        return None

    def _suspend_recording(self, frame: FrameType) -> Any:
        """Leave the recorder until `frame` returns: under a dispatch mode, `scan` and its like fail."""
        recorder: Any = torch_private.recording_mode()
        if recorder is None or frame.f_back is None:
            return None
        recorder.refuse(f"calls the control-flow operator {frame.f_back.f_code.co_name}")
        recorder.__exit__(None, None, None)

        def resume(frame: FrameType, event: str, argument: Any) -> Any:
            if event == "return":  # This event also ends a frame that raises.
                recorder.__enter__()
            return resume

        return resume

    def _line(self, frame: FrameType, event: str, argument: Any) -> Any:
        code = frame.f_code
        if event == "line" and (line := lines_of(code, code.co_firstlineno).get(frame.f_lineno)):
            try:
                self._read_line(frame, line)
            except Exception as error:  # It would surface in the user's code, at the line being traced.
                self._refuse(f"uses an object whose state cannot be read ({one_line(error)})")
        return self._on_line

    def _read_line(self, frame: FrameType, line: Line) -> None:
        code = frame.f_code
        if (key := (id(code), frame.f_lineno, id(frame.f_globals))) not in self._lines:
            self._lines.add(key)
            self._read_names(frame, line)
        variables = frame.f_locals
        for owner, name in line.attributes:
            self._read(_evaluate(frame, variables, owner), name)
        for owner, holder in line.lookups:
            text = _evaluate(frame, variables, holder)
            is_name = isinstance(text, str) and text not in ATTRIBUTES_WHOLE
            self._read(_evaluate(frame, variables, owner), text if is_name else None)

    def _read_names(self, frame: FrameType, line: Line) -> None:
        state = self._state
        for name in line.globals:
            if state.read_global(frame.f_globals, name) is ABSENT:
                state.explore(name, state.read_global(frame.f_builtins, name))
        for name in line.imports:  # The import may be relative, so each possible module counts.
            for module in filter(None, map(sys.modules.get, _readings(name, frame.f_globals))):
                state.explore(name, module)
        state.read_names("cell", line.cells)

    def _read(self, owner: Any, name: str | None) -> None:
        """Guard an attribute. An `ABSENT` owner means any object, and a name of None any attribute."""
        if owner is ABSENT:
            return self._state.read_everything() if name is None else self._state.read_names("user", [name])
        if not is_constant(owner):
            self._state.read_attributes(owner, name)

    def _torch_function(self, function: Any, args: Any, kwargs: dict[str, Any]) -> None:
        """Refuse calls that read values unseen by the recorder, as `torch.tensor([x])` does."""
        if torch_private.recording_mode() is None:
            return
        if function in _CONSTRUCTORS:
            lists = [given for given in (*args, *kwargs.values()) if isinstance(given, list | tuple)]
            is_hidden = any(isinstance(item, Tensor) for item in tree_flatten(lists)[0])
        else:
            is_hidden = function in _CONVERSIONS and not torch_private.is_recording()
        if is_hidden or function is Tensor.__dlpack__:
            self._refuse("reads a tensor's value in Python, to make another of it (torch.stack does not)")

    def _c_call(self, frame: FrameType, event: str, function: Any) -> None:
        if event != "c_call":
            return
        if (hidden := _UNSEEN.get(function.__name__)) and isinstance(function.__self__, hidden[0]):
            if torch_private.is_recording():
                self._refuse(hidden[1])
        elif frame.f_trace is self._on_line:
            if effect := trust.effect_of(function):
                self._refuse(effect)
            elif trust.is_torch_getter(function):
                self.getters[function] = None


def located(reason: str) -> str:
    """`reason`, with the user's line that is running, and the helper that it called, if any."""
    helper = None
    for frame, line in walk_stack(sys._getframe()):
        home = frame.f_globals.get("__name__", "")
        advice = next((text for prefix, text in _ADVICE.items() if home.startswith(prefix)), None)
        if advice and reason.startswith("reads a tensor's value"):
            return f"{reason} ({advice})"
        if home == _CALLER:
            break
        if origin_of(home) is Origin.USER:
            if helper is not None:  # Name the helper, as its internals mean nothing to the user.
                package, name = helper.f_globals["__name__"], helper.f_code.co_qualname
                reason = trust.effect_of_package(package) or f"calls {package}.{name}, which {reason}"
            return f"{reason} ({os.path.basename(frame.f_code.co_filename)}, line {line})"
        if home != "contextlib":
            helper = frame if origin_of(home) is Origin.HELPER and frame.f_trace is not None else None
    return reason


def _evaluate(frame: FrameType, variables: Any, variable: Variable | None) -> Any:
    """The value of `variable`, or `ABSENT` if it takes running code to find it."""
    if variable is None:
        return ABSENT
    code = frame.f_code
    is_local = variable.name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars)
    value = (variables if is_local else frame.f_globals).get(variable.name, ABSENT)
    for name in variable.attributes:
        value = _stored(value, name)
    return value


def _stored(owner: Any, name: str) -> Any:
    """An attribute of an instance, unless a property or other code computes it."""
    descriptor = getattr(type(owner), name, None)
    if type(descriptor).__name__ == "member_descriptor":
        return getattr(owner, name, ABSENT)
    if hasattr(descriptor, "__set__") or not has_dict(type(owner)):
        return ABSENT
    tables = [vars(owner)]
    if isinstance(owner, nn.Module) and descriptor is None and "training" in tables[0]:
        tables += [*torch_private.tensor_tables(owner), dict(owner.named_children())]
    return next((table[name] for table in tables if name in table), ABSENT)


def _readings(name: str, namespace: dict[str, Any]) -> list[str]:
    """The modules that `import name` or `from .name import` may give."""
    package = namespace.get("__package__") or ""
    levels = range(1, package.count(".") + 2) if package else ()
    return [name, name.partition(".")[0], *(resolve_name("." * level + name, package) for level in levels)]
