"""Which variables and attributes each line of a function reads, from its bytecode."""

import dis
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from types import CodeType
from typing import Any, NamedTuple

# Built-ins that take an attribute's name as their second argument, and those that read every attribute.
BY_NAME = frozenset(("getattr", "hasattr", "setattr", "delattr"))
WHOLE = frozenset(("vars", "dir"))
_METHODS_BY_NAME = frozenset(("__getattribute__", "__setattr__"))
ATTRIBUTES_WHOLE = frozenset(("__dict__", "__reduce_ex__", "__reduce__", "__getstate__"))
_NO_OPERATION = frozenset(("NOP", "EXTENDED_ARG", "KW_NAMES", "PUSH_NULL", "NOT_TAKEN"))
_JUMPS = frozenset((*dis.hasjrel, *dis.hasjabs))


class Variable(NamedTuple):
    """An expression such as `self.config`: a variable, and the attributes that follow it."""

    name: str
    attributes: tuple[str, ...] = ()


class Lookup(NamedTuple):
    """A read of attributes that the bytecode does not name. None stands for an expression that is unknown."""

    owner: Variable | None
    #: The variable that holds the attribute's name. Without one, any attribute may be read.
    name: Variable | None = None


@dataclass
class Line:
    globals: list[str] = field(default_factory=list)
    cells: list[str] = field(default_factory=list)
    #: The owner and name of each attribute that the bytecode names. An owner that is no variable is None.
    attributes: list[tuple[Variable | None, str]] = field(default_factory=list)
    imports: list[str] = field(default_factory=list)
    lookups: list[Lookup] = field(default_factory=list)


@lru_cache(maxsize=4096)
def lines_of(code: CodeType, first_line: int) -> dict[int | None, Line]:
    """What each line of `code` reads or assigns. `first_line` tells apart equal code at other places."""
    lines: dict[int | None, Line] = defaultdict(Line)
    steps = [step for step in dis.get_instructions(code) if step.opname not in _NO_OPERATION]
    assigned: dict[int | None, set[str]] = defaultdict(set)
    for place, step in enumerate(steps):
        line, operation, name = lines[_line_of(step)], step.opname, step.argval
        # A line is looked at before it runs, so a variable that it has assigned has no known value.
        unknown = assigned[_line_of(step)]
        if operation.startswith("STORE_") and operation != "STORE_ATTR":
            unknown.update(_names(step))
        if operation.endswith(("_GLOBAL", "_NAME", "_GLOBALS")) and operation != "IMPORT_NAME":
            if name in BY_NAME | WHOLE and dis.stack_effect(step.opcode, step.arg) == 2:  # It is called.
                owner, key, *_ = *_arguments(steps[place + 1 :], unknown), None, None
                _add_lookup(line, owner, key if name in BY_NAME else None)
            else:
                line.globals.append(name)
        elif operation.endswith("DEREF"):
            line.cells.append(name)
        elif operation.endswith(("_ATTR", "_METHOD", "IMPORT_FROM")):
            owner = None if operation == "IMPORT_FROM" else _receiver(code, steps[: place + 1], unknown)
            _add_lookup(line, owner, name)
            if name in _METHODS_BY_NAME:  # Called on a class, it takes the owner before the name.
                given = _arguments(steps[place + 1 :], unknown)[: -1 if name == "__setattr__" else None]
                owner, key = [owner, *given][-2:] if given else (None, None)
                _add_lookup(line, owner, key)
        elif operation == "IMPORT_NAME":
            line.imports.append(name)
        elif operation == "MATCH_CLASS" or (operation == "LOAD_CONST" and _formats_attributes(name)):
            line.lookups.append(Lookup(None))
    return dict(lines)


@lru_cache(maxsize=4096)
def may_catch(code: CodeType) -> bool:
    """Whether `code` has a `try` block, or ends a `with` block and so may swallow an exception."""
    names = [step.opname for step in dis.get_instructions(code)]
    return code.co_name == "__exit__" or names.count("PUSH_EXC_INFO") > names.count("WITH_EXCEPT_START")


def _add_lookup(line: Line, owner: Any, key: Any) -> None:
    owner = owner if isinstance(owner, Variable) else None
    if isinstance(key, str) and key not in ATTRIBUTES_WHOLE:
        line.attributes.append((owner, key))
    else:
        line.lookups.append(Lookup(owner, key if isinstance(key, Variable) else None))


def _arguments(steps: Sequence[dis.Instruction], unknown: set[str]) -> list[Variable | str | None]:
    """The arguments of the call that `steps` go on to make: variables, strings, and None for the rest."""
    stack: list[Any] = []
    for step in steps:
        depth = len(stack) + dis.stack_effect(step.opcode, step.arg)
        if step.opcode in _JUMPS or depth <= 0:
            return stack if "CALL" in step.opname and step.opname != "CALL_FUNCTION_EX" else []
        if _loads_variable(step) and depth - len(stack) == len(_names(step)):
            stack += [None if name in unknown else Variable(name) for name in _names(step)]
        elif step.opname == "LOAD_CONST" and isinstance(step.argval, str):
            stack.append(step.argval)
        elif step.opname == "LOAD_ATTR" and depth == len(stack) and isinstance(stack[-1], Variable):
            stack[-1] = stack[-1]._replace(attributes=(*stack[-1].attributes, step.argval))
        else:
            kept = min(depth - 1, len(stack) - step.opname.endswith(("_ATTR", "_METHOD")))
            stack = stack[:kept] + [None] * (depth - kept)
    return []


def _receiver(code: CodeType, steps: Sequence[dis.Instruction], unknown: set[str]) -> Variable | None:
    """The expression whose attribute the last of `steps` reads, if it is a variable."""
    before = [step for step in steps[-4:-1] if step.opname != "PRECALL"][-2:]
    calls_super = len(before) == 2 and before[0].argval == "super" and before[1].opname == "CALL"
    if steps[-1].opname == "LOAD_SUPER_ATTR":  # From Python 3.12 on, the instance is loaded just before.
        return Variable(_names(steps[-2])[-1]) if _loads_variable(steps[-2]) else None
    if calls_super and code.co_argcount:
        return Variable(code.co_varnames[0])
    attributes: list[str] = []
    for step, following in zip(reversed(steps[:-1]), reversed(steps), strict=False):
        if following.is_jump_target:  # As in `(a or b).__dict__`.
            return None
        if step.opname != "LOAD_ATTR":
            is_known = _loads_variable(step) and _names(step)[-1] not in unknown
            return Variable(_names(step)[-1], tuple(attributes)) if is_known else None
        attributes.insert(0, step.argval)
    return None


def _formats_attributes(constant: Any) -> bool:
    """Whether this is a template such as "{0.name}", with which `str.format` reads an attribute."""
    fields = constant.split("{")[1:] if isinstance(constant, str) else ()
    return any("}" in text and "." in text.partition("}")[0].partition(":")[0] for text in fields)


def _loads_variable(step: dis.Instruction) -> bool:
    return step.opname.startswith(("LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL"))


def _names(step: dis.Instruction) -> tuple[str, ...]:
    """From Python 3.13 on, one instruction may name two variables."""
    return step.argval if isinstance(step.argval, tuple) else (step.argval,)


def _line_of(step: dis.Instruction) -> int | None:
    return step.positions.lineno if step.positions else None
