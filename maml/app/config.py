"""From a composed or stored config to a checked ``TrainConfig``."""

from collections.abc import Mapping
from dataclasses import MISSING as NO_DEFAULT
from dataclasses import fields, is_dataclass
from difflib import get_close_matches
from typing import Any, cast

from omegaconf import MISSING, DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from maml.app.checks import check_choice
from maml.app.schema import VARIANTS, TrainConfig
from maml.errors import UserError


def check_config(config: DictConfig | Mapping[str, Any]) -> TrainConfig:
    """Check every key, type and range, or raise a ``UserError`` that names the key at fault.

    The values go into a fresh schema, so a key that Hydra's ``+`` added is refused like any other typo.
    """
    try:
        values = OmegaConf.to_container(OmegaConf.create(cast(Any, config)), resolve=True)
        assert isinstance(values, dict)
        if isinstance(values.get("task"), dict):
            raise UserError(
                "A task file must start with the line '# @package _global_'. If it does, a byte-order "
                "mark hides that line: save the file as plain UTF-8."
            )
        schema = OmegaConf.structured(TrainConfig(**_sections(values)))
        _check_keys(values, schema)
        return cast(TrainConfig, OmegaConf.to_object(OmegaConf.merge(schema, values)))
    except MissingMandatoryValue as error:
        raise UserError(f"The config has no value for {error.full_key}.") from error
    except OmegaConfBaseException as error:
        raise UserError(f"{error.full_key or 'The config'}: {str(error).splitlines()[0]}") from error


def explain_unknown_key(key: str) -> str:
    """Why ``key`` is not in a config: it belongs to another variant of its section, or it is a typo."""
    owners: dict[str, list[str]] = {}
    for section in fields(TrainConfig):
        owners[section.name] = []
        for name, kind in VARIANTS.get(section.name, {"": section.type}).items():
            for field in fields(kind) if is_dataclass(kind) else ():
                owners.setdefault(f"{section.name}.{field.name}", []).append(f"{section.name}={name}")
    if owners.get(key):
        return f"{key} is not a key of this config. It goes with {' or '.join(owners[key])}."
    # Someone who types steps=500 means trainer.steps.
    nearest = [known for known in owners if known.endswith(f".{key}")] or get_close_matches(key, owners, n=1)
    advice = f"Did you mean {' or '.join(nearest)}?" if nearest else "--help lists the keys."
    return f"There is no key {key}. {advice}"


def _sections(values: dict[Any, Any]) -> dict[str, Any]:
    """An empty schema for each top-level key, of the variant that ``values`` names."""
    sections: dict[str, Any] = {}
    for field in fields(TrainConfig):
        section, kind = values.get(field.name), field.type
        if not is_dataclass(kind):
            sections[field.name] = MISSING if field.default is NO_DEFAULT else field.default
            continue
        if not isinstance(section, dict):
            raise UserError(f"{field.name} must be a section with keys of its own, not {section!r}.")
        if variants := VARIANTS.get(field.name):
            check_choice(f"{field.name}.name", section.get("name"), variants)
            kind = variants[section["name"]]
        sections[field.name] = OmegaConf.structured(kind)
    return sections


def _check_keys(values: dict[Any, Any], schema: DictConfig, prefix: str = "") -> None:
    known = set(schema)  # Unlike the schema itself, this counts keys that have no value yet.
    for key, value in values.items():
        name = f"{prefix}{key}"
        if key not in known:
            raise UserError(explain_unknown_key(name))
        if isinstance(value, dict) and isinstance(section := schema.get(key), DictConfig):
            _check_keys(value, section, f"{name}.")
