"""Users' own classes, named by ``_target_``."""

import inspect
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import hydra.utils
from hydra.errors import InstantiationException
from torch import nn

from maml.app.config.hydra_private import locate
from maml.errors import UserError
from maml.functional.objective import Objective


@contextmanager
def _importing_from_here() -> Iterator[None]:
    """``python -m maml`` finds modules in the current folder, so the other spellings do too."""
    here = os.getcwd()
    sys.path.append(here)
    try:
        yield
    finally:
        del sys.path[len(sys.path) - 1 - sys.path[::-1].index(here)]


def check_target(key: str, spec: Any) -> None:
    if not isinstance(spec, dict) or not isinstance(spec.get("_target_"), str):
        raise UserError(f"{key} needs an import path, as in {key}._target_=my_module.MyClass.")


def named_targets(key: str, specs: Any, *, listed: bool = True) -> dict[str, dict[str, Any]]:
    """By their full keys: none, one, a section of several or, if they may be ``listed``, a list."""
    if listed and isinstance(specs, dict) and "_target_" in specs:
        found = {key: specs}
    elif listed and isinstance(specs, list):
        found = {f"{key}.{place}": spec for place, spec in enumerate(specs)}
    elif specs is None or (isinstance(specs, dict) and "_target_" not in specs):
        found = {f"{key}.{name}": spec for name, spec in (specs or {}).items() if spec is not None}
    else:
        raise UserError(f"{key} takes import paths by name, as in +{key}.NAME._target_=my_module.MyClass.")
    for place, spec in found.items():
        check_target(place, spec)
    return found


def instantiate(key: str, spec: dict[str, Any], *first: Any) -> Any:
    """Call ``spec["_target_"]`` with ``first`` and the other entries. Its faults keep their traceback."""
    with _importing_from_here():
        for place, nested in targets_in(spec, key):
            _check_call(place, nested, first if nested is spec else ())
        try:
            return hydra.utils.instantiate(spec, *first, _convert_="all")
        except InstantiationException as error:
            raise (error.__cause__ or error) from None


def instantiate_function(key: str, spec: dict[str, Any]) -> Any:
    """For a loss, a metric or a transform. A class is built, and so is called a function that needs no more
    than the entries. Any other function is itself the result, with the entries as its keywords."""
    target = _locate(key, spec["_target_"])
    if isinstance(target, Objective) and len(spec) == 1:
        return target
    is_factory = isinstance(target, type) or (
        inspect.isfunction(target)
        and all(_has_value(p, spec) for p in inspect.signature(target).parameters.values())
    )
    made = instantiate(key, spec if is_factory else spec | {"_partial_": True})
    if not (callable(made) or isinstance(made, Objective)):
        raise UserError(f"{key} must make something that can be called, not a {type(made).__name__}.")
    return made


def _has_value(parameter: inspect.Parameter, spec: dict[str, Any]) -> bool:
    optional = parameter.default is not parameter.empty or parameter.kind is parameter.VAR_KEYWORD
    return optional or parameter.name in spec or "_args_" in spec


def signature_of(key: str, path: str) -> inspect.Signature:
    if not callable(target := _locate(key, path)):
        raise UserError(f"{key}._target_ is {path}, which is neither a class nor a function.")
    try:
        return inspect.signature(target)
    except ValueError:  # Some built-in functions have none.
        return inspect.signature(lambda *args, **keywords: None)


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
    if isinstance(value, list | tuple):
        value = dict(enumerate(value))
    for name, item in value.items() if isinstance(value, dict) else ():
        yield from targets_in(item, f"{key}.{name}" if key else str(name))


def _check_call(key: str, spec: dict[str, Any], first: tuple[Any, ...]) -> None:
    path = spec["_target_"]
    signature = signature_of(key, str(path))
    arguments = {name: value for name, value in spec.items() if not (name[:1] == name[-1:] == "_")}
    try:
        (signature.bind_partial if spec.get("_partial_") else signature.bind)(
            *(first or spec.get("_args_", ())), **arguments
        )
    except TypeError as error:
        uncalled = inspect.isfunction(_locate(key, path)) and "missing" in str(error) and "." in key
        raise UserError(
            f"{key} does not fit {path}{signature}: {error}. Give an argument as +{key}.NAME=VALUE."
            + f" To pass the function on without calling it, add +{key}._partial_=true." * uncalled
        ) from None


@_importing_from_here()
def _locate(key: str, path: str) -> Any:
    advice = "Write it as my_module.MyClass, for a module that is installed or in the current folder."
    if not all(part.isidentifier() for part in path.split(".")):
        raise UserError(f"{key}._target_ is {path!r}, which is not an import path. {advice}")
    try:
        return locate(path)
    except ImportError as failure:
        error: Any = failure.__cause__
        # One that names no part of the path comes from inside the user's module, and is a fault of that.
        is_absent = isinstance(error, ModuleNotFoundError | AttributeError)
        if not (is_absent and str(error.name).rpartition(".")[2] in path.split(".")):
            raise error from None
        raise UserError(f"{key}._target_ is {path}, which was not found: {error}. {advice}") from None
