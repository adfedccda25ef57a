"""Hydra's ``KEY=VALUE`` overrides, on a command line and on a stored config."""

import os
import re
from collections.abc import Mapping, Sequence
from importlib.resources import files
from typing import Any, cast

from hydra import compose, initialize_config_module
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import ConfigAttributeError, ConfigKeyError, OmegaConfBaseException

from maml.app.config.arguments import as_path
from maml.app.config.hydra_private import ONE_AT_A_TIME, fresh_singletons
from maml.app.config.validate import explain_unknown_key
from maml.errors import UserError
from maml.validation import check_choice, suggest

_PATH_KEYS = ("data.root", "model.id", "model.state_dict", "policy.plan", "hydra.run.dir", "hydra.sweep.dir")
_COLUMN_KEYS = ("data.task_column", "data.target_column")
# These may hold a section, but are no group of files.
OPEN_KEYS = ("loss", "metrics", "callbacks")
# How a list, a dict, a quotation or a sweep such as range(3) starts.
_GRAMMAR = re.compile(r"""[\[{'"]|[a-z_]*\(""")
_KEPT_KEYS = ("ways", "split_ways", "shots", "queries", "transform", *(key[5:] for key in _COLUMN_KEYS))


def quote_path(argument: str, *, sweep: bool = False) -> str:
    """Hydra's grammar refuses accents, brackets and ``=`` outside quotes, and paths have them.

    Any key of a user's own class may hold a path, so other text is quoted too if Hydra cannot read it.
    """
    key, equals, value = argument.partition("=")
    is_path = key.lstrip("+") in _PATH_KEYS + _COLUMN_KEYS
    if not equals or value == "null" or (value[:1] in ("'", '"') and _is_readable(argument)):
        return argument
    if is_path and not value:  # Most likely an unset shell variable, and never meant as the current folder.
        wanted = "a name" if key in _COLUMN_KEYS else "a path"
        raise UserError(f"{key}= has no value. Give {wanted}, or leave the key out.")
    if not is_path and (_GRAMMAR.match(value) or _is_readable(argument)):
        return argument
    several = sweep and not key.lstrip("+").startswith("hydra.") and not os.path.exists(as_path(value))
    paths = value.split(",") if several else [value]
    quoted = (QuotedString(os.path.expanduser(path), Quote.single).with_quotes() for path in paths)
    return f"{key}={','.join(quoted)}"


def _is_readable(argument: str) -> bool:
    try:
        OverridesParser.create().parse_overrides([argument])
    except HydraException:
        return False
    return True


def explain_unreadable(argument: str) -> str:
    return f"Cannot read {argument!r}. Write KEY=VALUE, or \"KEY='VALUE'\" if it has odd characters."


def explain_refused(message: str) -> str | None:
    """Hydra's complaint about a ``+`` or a ``~``, in the command line's terms. None for any other."""
    if deleted := re.match(r"Could not delete from config. '(.*?)' does not exist", message):
        return explain_unknown_key(deleted[1])
    if added := re.match(r"Multiple values for (\S+)\. |force-add of config groups .*'\+\+(.*?)=", message):
        group = added[1] or added[2]
        return (
            f"{group} has a choice already. Write {group}=NAME without a +, "
            f"or in a file's defaults 'override /{group}: NAME'."
        )
    return None


def check_folder_keys(hydra_section: DictConfig) -> None:
    """Hydra lets a ``+`` add any key there, and the run would go to another folder than was meant."""
    known = ("hydra.run.dir", "hydra.sweep.dir", "hydra.sweep.subdir")
    for key in (f"hydra.{kind}.{name!s}" for kind in ("run", "sweep") for name in hydra_section[kind]):
        if key not in known:
            raise UserError(f"There is no key {key}. {suggest(key, known)}")


def apply_overrides(
    values: Mapping[str, Any], arguments: Sequence[str], image_format: Mapping[str, Any]
) -> DictConfig:
    """A copy of a run's whole config with other values, for ``check_config``. A later argument wins.

    ``data=NAME`` or ``task=NAME`` swaps the data set alone, before the other arguments apply. The new one
    keeps the run's episode sizes and, as far as it has keys for that, its transform, its columns and its
    ``image_format``.
    """
    overrides = [(argument, _parse(argument)) for argument in arguments]
    swaps = {argument: override for argument, override in overrides if _swaps_data(override)}
    if swaps:
        kept = {key: values["data"][key] for key in _KEPT_KEYS if key in values["data"]} | dict(image_format)
        # As in training, the data group beats a task's choice.
        chosen = sorted(swaps.values(), key=lambda override: override.key_or_group == "data")[-1]
        data = _data_section(chosen.key_or_group, str(chosen.value()))
        values = {**values, "data": data | {key: kept[key] for key in kept.keys() & data.keys()}}
    config = OmegaConf.create(dict(values), flags={"struct": True})
    for argument, override in (pair for pair in overrides if pair[0] not in swaps):
        key, value = override.key_or_group, override.value()
        if isinstance(values.get(key), dict) and not isinstance(value, dict) and key not in OPEN_KEYS:
            raise UserError(
                f"{argument} picks a config file, which only a new run can do. "
                "Set single keys of the run's config.yaml, as in data.shots=5."
            )
        try:
            adds = override.is_add() or override.is_force_add() or key == "loss._target_"
            OmegaConf.update(config, key, value, force_add=adds or isinstance(value, dict))
        except (ConfigAttributeError, ConfigKeyError) as error:
            raise UserError(explain_unknown_key(key)) from error
        except (OmegaConfBaseException, ValueError, TypeError) as error:
            raise UserError(f"Cannot set {key}: {str(error).splitlines()[0]}") from error
    return config


def _swaps_data(override: Override) -> bool:
    return override.key_or_group in ("task", "data") and not isinstance(override.value(), dict)


def _data_section(group: str, name: str) -> dict[str, Any]:
    folder = files("maml.configs") / group
    check_choice(group, name, sorted(file.name.removesuffix(".yaml") for file in folder.iterdir()))
    with ONE_AT_A_TIME, fresh_singletons(), initialize_config_module("maml.configs", version_base="1.3"):
        return cast(dict[str, Any], OmegaConf.to_container(compose("train", [f"{group}={name}"]).data))


def _parse(argument: str) -> Override:
    try:
        override = OverridesParser.create().parse_overrides([quote_path(argument)])[0]
    except HydraException as error:
        raise UserError(explain_unreadable(argument)) from error
    if override.is_delete() or override.package is not None:
        raise UserError(f"Cannot apply {argument!r} to a stored run. Write KEY=VALUE.")
    if override.is_sweep_override():
        raise UserError(
            f"{argument} is a sweep, and this command takes one value. Write a list as [1,2], "
            "and text with a comma as \"KEY='A,B'\"."
        )
    return override
