"""The code and the objects that the guard understands. Whatever is not listed here makes a call eager."""

import re
import sys
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable
from contextvars import ContextVar
from enum import Enum, auto
from functools import cache, lru_cache, partial
from gc import get_referents
from operator import attrgetter
from threading import local
from types import (
    BuiltinFunctionType,
    FunctionType,
    MappingProxyType,
    MethodType,
    MethodWrapperType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any
from weakref import ref

import torch
from torch import Tensor

from maml.compiling.structure import per_class
from maml.state.edits import ABSENT


class Origin(Enum):
    """Where a piece of Python code comes from, which decides how closely it is traced."""

    #: User code has its lines and C calls checked. Packages such as transformers count as user code.
    USER = auto()
    #: Library code is trusted to depend on its arguments and PyTorch's modes alone, with no other effects.
    LIBRARY = auto()
    #: A helper counts as its caller: `queue` is harmless inside PyTorch, but not inside the user's step.
    HELPER = auto()


_TORCH_PARTS = (
    *("nn", "autograd", "optim", "amp", "func", "functional", "distributions", "linalg", "fft", "special"),
    *("overrides", "library", "compiler", "jit", "fx", "return_types", "_C", "_tensor", "_functorch", "_ops"),
    *("_library", "_dynamo", "_compile", "_jit_internal", "_VF", "_refs", "_prims_common", "_decomp"),
    *("utils._pytree", "utils._contextlib", "utils.checkpoint", "utils.hooks", "utils._foreach_utils"),
)
_LIBRARIES = (
    *("maml", "abc", "_collections_abc", "enum", "importlib", "inspect", "re", "typing", "typing_extensions"),
    *("warnings", "_py_warnings"),
    *(f"torch.{part}" for part in _TORCH_PARTS),
    # The parser of OmegaConf's interpolations, whose caches change with every use.
    *("antlr4", "omegaconf.grammar", "omegaconf.grammar_parser", "omegaconf.vendor"),
)
_HELPERS = {"torch", "numpy", "sympy", "mpmath", "triton", "numba", "llvmlite", *sys.stdlib_module_names}

# Modules whose C functions and classes compute from their arguments alone, apart from `_IMPURE`.
_PURE = {
    *("builtins", "math", "cmath", "operator", "itertools", "functools", "collections", "re", "sre", "abc"),
    *("bisect", "heapq", "struct", "string", "json", "decimal", "datetime", "types", "typing", "weakref"),
    *("contextvars", "unicodedata", "codecs", "hashlib", "numpy"),
}
_IMPURE = {
    *("print", "input", "open", "breakpoint", "eval", "exec", "globals", "__import__"),
    *("now", "today", "utcnow", "fromfile", "tofile", "dump", "__subclasses__"),
}
# Harmless functions of other modules.
_HARMLESS = {
    *("sys._getframe", "sys.exc_info", "sys.intern", "sys.getfilesystemencoding", "posix.fspath"),
    *("nt.fspath", "_thread.get_ident", "_thread.allocate_lock", "torch._C._log_api_usage_once"),
}
_LOCKS = ("lock", "RLock")
# Through these, Python reads a tensor's memory or learns where it lies, and no operator shows it.
_TENSOR_MEMORY = {"data_ptr", "untyped_storage", "storage_offset", "apply_", "map_", "map2_", "share_memory_"}
_TORCH_OPERATORS = ("torch._C._nn", "torch._C._linalg", "torch._C._fft", "torch._C._special")
_TORCH_GETTER = re.compile(r"(^|_)(is|get|has|are)[_A-Z]")
_EFFECTS = {
    "print": "prints",
    "open": "opens a file",
    "write": "writes to a file",
    "time": "reads the clock",
    "datetime": "reads the clock",
    "logging": "logs a message",
    "random": "draws random numbers from Python or NumPy",
}

_IMMUTABLE_TYPE, _NOT_INSTANTIABLE = 1 << 8, 1 << 7
# C classes whose instances never change in a way that a call could read.
_IMMUTABLE = {
    *("code", "ellipsis", "NotImplementedType", "Pattern", "GenericAlias", "UnionType", "Union", "TypeVar"),
    *("getset_descriptor", "member_descriptor", "method_descriptor", "classmethod_descriptor", "_abc_data"),
    *("wrapper_descriptor", "_tuplegetter", "itemgetter", "date", "time", "timedelta", "tzinfo", "Struct"),
    *("layout", "memory_format", "finfo", "iinfo", "dtype", "generic", "ufunc", "_ArrayFunctionDispatcher"),
    *("int", "float", "complex", "str", "bytes", "ScriptFunction", "instancemethod", *_LOCKS),
}
_MOST_ARRAY_BYTES = 2**20


@cache
def origin_of(module: str | None) -> Origin:
    name = module or ""
    if name == "torch" or any(name == library or name.startswith(f"{library}.") for library in _LIBRARIES):
        return Origin.LIBRARY
    return Origin.HELPER if name.partition(".")[0] in _HELPERS - {"__main__"} else Origin.USER


def effect_of_package(module: str) -> str | None:
    """Plain words for what a call into this module does, if it is a familiar one."""
    parts = module.split(".")
    return _EFFECTS.get((parts[1] if parts[0] == "numpy" and parts[1:] else parts[0]).lstrip("_"))


def effect_of(function: Any) -> str | None:
    """Why a replay cannot skip this C function or class, or None if it can. It completes "It ..."."""
    name, owner = function.__name__, getattr(function, "__self__", None)
    home, kind = function.__module__ or "", None
    if owner is not None and not home:
        bases = (owner if isinstance(owner, type) else type(owner)).__mro__
        kind = next((base for base in bases if name in vars(base) and is_native(base)), type(owner))
        home = kind.__module__
    if isinstance(owner, Tensor):
        return f"looks at a tensor's memory with {name}()" if name in _TENSOR_MEMORY else None
    if home.partition(".")[0] == "torch":
        operator = home in _TORCH_OPERATORS or function.__qualname__.startswith("_VariableFunctions")
        known = operator or isinstance(function, type) or is_torch_getter(function)
        known = known or (kind is not None and issubclass(kind, tuple | torch.autograd.graph.Node))
        known = known or (kind is not None and kind.__name__ == "_FunctionBase")
    else:
        known = home.partition(".")[0].lstrip("_") in _PURE and not home.startswith("numpy.random")
        known = (known and name not in _IMPURE) or (kind or function).__name__ in (*_LOCKS, "_local")
    if known or f"{home}.{name}" in _HARMLESS:
        return None
    return _EFFECTS.get(name) or effect_of_package(home) or f"calls {home}.{function.__qualname__}"


def is_torch_getter(function: Any) -> bool:
    """Whether this C function reads one of PyTorch's settings, as `torch.get_num_threads` does."""
    home = function.__module__ or ""
    return home.partition(".")[0] == "torch" and bool(_TORCH_GETTER.search(function.__name__))


def is_native(kind: type) -> bool:
    """Whether a class is written in C."""
    constructor = vars(kind).get("__new__")
    return bool(kind.__flags__ & (_IMMUTABLE_TYPE | _NOT_INSTANTIABLE)) or (
        isinstance(constructor, BuiltinFunctionType) and constructor.__self__ is kind
    )


def nothing(value: Any) -> tuple[Any, ...]:
    return ()


def _items(container: Any) -> tuple[Any, ...]:
    """A container's length and items, read by its built-in class so that no code of a subclass runs."""
    kind = next(kind for kind in (list, deque, set, tuple, frozenset) if isinstance(container, kind))
    return (kind.__len__(container), *kind.__iter__(container))  # type: ignore[attr-defined]


def _entries(table: Any) -> tuple[Any, ...]:
    if type(table) in (dict, OrderedDict, MappingProxyType):
        return (len(table), *table, *table.values())
    # An ordered dict keeps its order apart from its entries.
    base = next(base for base in type(table).__mro__ if is_native(base))
    return (base.__len__(table), *base.keys(table), *base.values(table))  # type: ignore[attr-defined]


def _array(array: Any) -> tuple[Any, ...]:
    return f"{array.dtype} {array.shape} {array.strides}", array.tobytes()


def _cached_results(function: Any) -> tuple[Any, ...]:
    held = sorted(get_referents(function), key=id)
    return (len(held), *held)


CACHED_FUNCTION = type(lru_cache(nothing))
# For each C class, a function that gives all that an instance holds beside its attributes.
_READERS: dict[type, Callable[[Any], tuple[Any, ...]]] = {
    **dict.fromkeys((SimpleNamespace, local, ModuleType, type, torch.Generator, BaseException), nothing),
    **dict.fromkeys((list, deque, set, tuple, frozenset), _items),
    **dict.fromkeys((dict, MappingProxyType), _entries),
    **dict.fromkeys(map(type, ({}.keys(), {}.values())), lambda view: (len(view), *view)),
    **dict.fromkeys((staticmethod, classmethod), lambda method: (method.__func__,)),
    # A function of a module has that module, or pybind11's record, in the place of an instance.
    BuiltinFunctionType: lambda function: () if function.__module__ else (function.__self__,),
    MethodWrapperType: lambda method: (method.__self__,),
    defaultdict: lambda table: (*_entries(table), table.default_factory),
    FunctionType: attrgetter("__code__", "__defaults__", "__kwdefaults__"),
    MethodType: attrgetter("__self__", "__func__"),
    property: attrgetter("fget", "fset"),
    partial: attrgetter("func", "args", "keywords"),
    slice: attrgetter("start", "stop", "step"),
    ref: lambda reference: (reference(),),
    ContextVar: lambda variable: (variable.get(ABSENT),),
    CACHED_FUNCTION: _cached_results,
}


def reader_of(value: Any) -> Callable[[Any], tuple[Any, ...]] | None:
    """The function that gives what `value` holds beside its attributes, or None if that cannot be read."""
    bases = type(value).__mro__
    if any(base.__name__ == "ndarray" and base.__module__ == "numpy" for base in bases):
        return None if value.dtype.hasobject or value.nbytes > _MOST_ARRAY_BYTES else _array
    return _reader_of_class(type(value))


@per_class
def _reader_of_class(kind: type) -> Callable[[Any], tuple[Any, ...]] | None:
    # A C class of an empty object's size, such as `Generic`, has no room for state.
    native = [base for base in kind.__mro__ if is_native(base) and base.__basicsize__ > object.__basicsize__]
    for base in native:
        if base in _READERS:
            return _READERS[base]
        if base.__name__ in _IMMUTABLE and origin_of(base.__module__) is not Origin.USER:
            return nothing
    return None if native else nothing
