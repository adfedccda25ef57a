"""Pins what users rely on. After a deliberate change: python -m tests.test_public_names"""

import dis
import importlib
import inspect
import re
from dataclasses import MISSING, fields, is_dataclass
from functools import cached_property, reduce
from importlib.resources import files
from operator import or_
from pathlib import Path
from typing import get_args

from torch import nn

from maml.app import cli
from maml.app.config.schema.gan import GAN_VARIANTS, GanConfig
from maml.app.config.schema.meta import META_VARIANTS, MetaConfig
from maml.gan.penalty import KINDS
from maml.meta.algorithm.batch_norm import BATCH_NORM_MODES
from maml.meta.algorithm.recipes import RECIPES
from tests.support import recipes

SNAPSHOT = Path(__file__).with_name("public_names.txt")
PACKAGES = ("maml", "maml.data", "maml.models")
# The manual imports these from a module that exports nothing.
OTHERS = {"maml.gan.quality": ("controls", "distances", "mode_coverage")}
OPERATORS = ("__call__", "__matmul__", "__enter__", "__exit__", "__iter__", "__len__", "__getitem__")
RESULT = " (a result)"


def signature(function):
    """Without annotations, whose text depends on the versions of Python and PyTorch."""
    found = inspect.signature(function)
    parameters = [
        one.replace(annotation=one.empty) for one in found.parameters.values() if one.name != "self"
    ]
    return re.sub(r" at 0x\w+", "", str(found.replace(parameters=parameters, return_annotation=found.empty)))


def is_ours(thing):
    return getattr(thing, "__module__", "").partition(".")[0] == "maml"


def members_of(kind):
    bases = filter(is_ours, reversed(kind.__mro__))
    return {name: member for base in bases for name, member in vars(base).items()}


def attributes_of(kind):
    """Fields, properties, and what the constructor sets."""
    members = members_of(kind)
    steps = dis.get_instructions(members["__init__"]) if is_ours(members.get("__init__")) else ()
    return {
        *getattr(kind, "_fields", ()),
        *(field.name for field in (fields(kind) if is_dataclass(kind) else ())),
        *(name for name, member in members.items() if isinstance(member, property | cached_property)),
        *(step.argval for step in steps if step.opname == "STORE_ATTR"),
    }


def class_lines(name, kind):
    base = next(base for base in kind.__mro__ if not is_ours(base))
    yield f"class {name}{f' < {base.__name__}' if issubclass(base, Exception | nn.Module) else ''}"
    yield from (f"  {key}" for key in sorted(attributes_of(kind)) if not key.startswith("_"))
    special = (*OPERATORS, *(() if name.endswith(RESULT) else ("__init__",)))
    for key, member in sorted(members_of(kind).items()):
        is_method = inspect.isfunction(member) or isinstance(member, classmethod | staticmethod)
        if is_method and (not key.startswith("_") or (key in special and is_ours(member))):
            yield f"  {key}{signature(getattr(kind, key))}"


def named(annotation, names):
    """What a quoted class or union stands for, as far as its module has it."""
    kinds = [names[name] for name in annotation.split(" | ") if name in names]
    return reduce(or_, kinds) if kinds else None


def returned_classes(thing):
    """Ours that a public function or method gives back: users hold them without importing them."""
    for name, member in members_of(thing).items() if inspect.isclass(thing) else [("", thing)]:
        if not name.startswith("_") and inspect.isfunction(member := getattr(member, "fget", member)):
            result = member.__annotations__.get("return")
            result = named(result, inspect.unwrap(member).__globals__) if isinstance(result, str) else result
            yield from (
                kind for kind in (result, *get_args(result)) if inspect.isclass(kind) and is_ours(kind)
            )


def library_lines():
    exports = {package: importlib.import_module(package).__all__ for package in PACKAGES} | OTHERS
    things = {
        f"{module}.{name}": getattr(importlib.import_module(module), name)
        for module, names in exports.items()
        for name in sorted(names)
    }
    reached = list(things.values())
    for thing in reached:  # It grows meanwhile.
        reached.extend(kind for kind in dict.fromkeys(returned_classes(thing)) if kind not in reached)
    results = sorted(reached[len(things) :], key=lambda kind: kind.__name__)
    for name, thing in [*things.items(), *((kind.__name__ + RESULT, kind) for kind in results)]:
        yield from class_lines(name, thing) if inspect.isclass(thing) else [f"{name}{signature(thing)}"]


def command_lines():
    for command in cli._COMMANDS:
        yield f"maml {command}"
        # Those of train are the config's keys, but for resume's.
        module = importlib.import_module(
            "maml.app.runs.resume" if command == "train" else f"maml.app.commands.{command}"
        )
        for field in fields(module._Options):
            yield f"  {field.name}{'' if field.default is MISSING else f'={field.default}'}"


def config_lines():
    for folder, prefix in ((files("maml.configs"), ""), (files("maml.configs") / "hydra", "hydra/")):
        for group in sorted((group for group in folder.iterdir() if group.is_dir()), key=str):
            choices = sorted(file.name[:-5] for file in group.iterdir() if file.name.endswith(".yaml"))
            yield from (f"{prefix}{group.name}={choice}" for choice in choices)
    for label, schema, variants in (
        ("meta-learning", MetaConfig, META_VARIANTS),
        ("GAN", GanConfig, GAN_VARIANTS),
    ):
        yield f"keys of a {label} task"
        for section in fields(schema):
            kinds = variants.get(section.name, {"": section.type})
            keys = {
                name: [key.name for key in fields(kind)] for name, kind in kinds.items() if is_dataclass(kind)
            }
            if not keys:
                yield f"  {section.name}"
            for key in sorted({key for names in keys.values() for key in names}):
                owners = [name for name, names in keys.items() if key in names]
                only = "" if len(owners) == len(keys) else f" with {', '.join(owners)}"
                yield f"  {section.name}.{key}{only}"


def surface():
    parts = {"Library": library_lines(), "Commands": command_lines(), "Config": config_lines()}
    return [line for title, lines in parts.items() for line in ("", f"# {title}", *lines)][1:]


def test_the_public_names_are_those_of_the_snapshot():
    assert surface() == SNAPSHOT.read_text(encoding="utf-8").splitlines(), __doc__


def test_the_tests_go_through_every_choice():
    assert tuple(RECIPES) == recipes.RECIPES
    assert tuple(name for name in RECIPES if RECIPES[name].prototypes) == recipes.WITH_PROTOTYPES
    assert (BATCH_NORM_MODES, KINDS) == (recipes.BATCH_NORM_MODES, recipes.PENALTY_KINDS)


if __name__ == "__main__":
    SNAPSHOT.write_text("\n".join(surface()) + "\n", encoding="utf-8")
