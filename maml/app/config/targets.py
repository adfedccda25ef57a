"""Users' own classes, named by ``_target_``."""

import importlib.util
import inspect
import os
import pkgutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import hydra.utils
from hydra.errors import InstantiationException
from torch import nn

from maml.errors import UserError


def check_target(key: str, spec: Any) -> None:
    if not isinstance(spec, dict) or not isinstance(spec.get("_target_"), str):
        raise UserError(f"{key} needs an import path, as in {key}._target_=my_module.MyClass.")


def instantiate(key: str, spec: dict[str, Any]) -> Any:
    """Call ``spec["_target_"]`` with the other entries. A fault inside it keeps its traceback."""
    with _importing_from_here():
        for place, nested in targets_in(spec, key):
            _check_call(place, nested)
        try:
            return hydra.utils.instantiate(spec, _convert_="all")
        except InstantiationException as error:
            raise (error.__cause__ or error) from None


def instantiate_network(key: str, spec: dict[str, Any]) -> nn.Module:
    network = instantiate(key, spec)
    if not isinstance(network, nn.Module):
        raise UserError(f"{key} must make a torch.nn.Module, not a {type(network).__name__}.")
    if not any(parameter.requires_grad for parameter in network.parameters()):
        raise UserError(f"{key} has no parameter that requires grad, so it cannot be trained.")
    return network


def targets_in(value: Any, key: str = "") -> Iterator[tuple[str, dict[str, Any]]]:
    """Every section with a ``_target_``, however deep, and its key."""
    if isinstance(value, dict) and "_target_" in value:
        yield key, value
    items = (
        value.items()
        if isinstance(value, dict)
        else enumerate(value)
        if isinstance(value, list | tuple)
        else ()
    )
    for name, item in items:
        yield from targets_in(item, f"{key}.{name}" if key else str(name))


def _check_call(key: str, spec: dict[str, Any]) -> None:
    path = spec["_target_"]
    function = _locate(key, str(path))
    if not callable(function):
        raise UserError(f"{key}._target_ is {path}, which is neither a class nor a function.")
    try:
        signature = inspect.signature(function)
    except ValueError:  # Some built-in functions have none.
        return
    arguments = {name: value for name, value in spec.items() if not (name[:1] == name[-1:] == "_")}
    try:
        (signature.bind_partial if spec.get("_partial_") else signature.bind)(
            *spec.get("_args_", ()), **arguments
        )
    except TypeError as error:
        raise UserError(
            f"{key} does not fit {path}{signature}: {error}. Give an argument as +{key}.NAME=VALUE."
        ) from None


def _locate(key: str, path: str) -> Any:
    advice = "Write it as my_module.MyClass, for a module that is installed or in the current folder."
    if not all(part.isidentifier() for part in path.split(".")):
        raise UserError(f"{key}._target_ is {path!r}, which is not an import path. {advice}")
    try:
        return pkgutil.resolve_name(path)
    except (ModuleNotFoundError, AttributeError) as error:
        # Either may also come from inside the user's module, and is then a fault of that module's.
        if error.name not in path.split("."):
            raise
        if isinstance(error, AttributeError) and hasattr(error.obj, "__path__"):
            # resolve_name drops the ImportError of a package's module, as if there were no such module.
            module = f"{error.obj.__name__}.{error.name}"  # type: ignore[attr-defined]
            if importlib.util.find_spec(module):
                importlib.import_module(module)
        raise UserError(f"{key}._target_ is {path}, which was not found: {error}. {advice}") from None


@contextmanager
def _importing_from_here() -> Iterator[None]:
    """``python -m maml`` finds modules in the current folder, so the other spellings do too."""
    here = os.getcwd()
    sys.path.append(here)
    try:
        yield
    finally:
        del sys.path[len(sys.path) - 1 - sys.path[::-1].index(here)]
