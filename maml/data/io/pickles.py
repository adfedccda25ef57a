"""Read pickles that hold arrays and plain values, and refuse any that would run code."""

import collections
import pickle
import re
from collections.abc import Callable
from typing import IO, Any

import numpy as np

from maml.errors import UserError


def load_plain_pickle(file: IO[bytes]) -> Any:
    """Numbers, text, bytes, lists, tuples, sets, dicts and NumPy arrays of numbers or text.

    Python 2's strings are read as Latin-1. An error gives the cause without the file's name.
    """
    try:
        return _plain(_Unpickler(file, encoding="latin1").load(), {})
    except UserError:
        raise
    except Exception as error:  # Unpickling damaged bytes can raise nearly anything.
        raise UserError(f"it is damaged, or not a pickle ({type(error).__name__}: {error}).") from error


class _Dtype:
    """Stands in for NumPy's, whose pickled state can make it take raw bytes for pointers to objects."""

    def __init__(self, code: str, *flags: object) -> None:
        if not re.fullmatch(r"[biufcSU]\d+", code):
            raise UserError(f"it holds an array of type {code!r}, and only numbers and text are read.")
        self.dtype = np.dtype(code)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


class _Array:
    array: np.ndarray

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        shape, dtype, fortran, data = state[-4:]
        self.array = _array(data, dtype, shape, "F" if fortran else "C")


def _array(data: Any, dtype: _Dtype, shape: Any, order: Any, axes: Any = None) -> np.ndarray:
    flat = np.frombuffer(data.encode("latin1") if isinstance(data, str) else data, dtype.dtype)
    return flat.reshape(shape, order=order) if axes is None else flat.reshape(shape).transpose(axes)


_ALLOWED: dict[str, Callable[..., Any]] = {
    "numpy.dtype": _Dtype,
    "numpy.ndarray": _Array,
    "numpy.core.multiarray._reconstruct": lambda *_: _Array(),
    "numpy.core.multiarray.scalar": lambda dtype, data: _array(data, dtype, (), "C").item(),
    "numpy.core.numeric._frombuffer": _array,
    "collections.OrderedDict": collections.OrderedDict,
    "collections.defaultdict": lambda *_: {},
    "builtins.list": list,
    "builtins.set": set,
    "builtins.frozenset": frozenset,
    # How Python 3 writes bytes in the protocols that Python 2 can read.
    "builtins.bytes": lambda: b"",
    "_codecs.encode": lambda text, _: text.encode("latin1"),
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        known = f"{module}.{name}".replace("numpy._core", "numpy.core").replace("__builtin__", "builtins")
        if known not in _ALLOWED:
            raise UserError(f"it asks for {module}.{name}, and only arrays and plain values are read.")
        # A pickle can set attributes on whatever it is handed, so it is handed nothing that lasts.
        return lambda *arguments: _ALLOWED[known](*arguments)


def _plain(value: Any, seen: dict[int, Any]) -> Any:
    if isinstance(value, _Array):
        return value.array
    if isinstance(value, _Dtype) or callable(value):
        raise UserError("it holds a type or a function, and only arrays and plain values are read.")
    if not isinstance(value, dict | list | tuple):
        return value
    if id(value) not in seen:
        if isinstance(value, dict):
            seen[id(value)] = {key: _plain(item, seen) for key, item in value.items()}
        else:
            seen[id(value)] = type(value)(_plain(item, seen) for item in value)
    return seen[id(value)]
