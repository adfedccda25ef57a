"""From a composed or stored config to a checked one."""

from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from typing import Any, NamedTuple, cast

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import ConfigKeyError, MissingMandatoryValue, OmegaConfBaseException

from maml.app.config.schema.gan import GAN_VARIANTS, GanConfig
from maml.app.config.schema.meta import META_VARIANTS, MetaConfig, own_algorithm
from maml.app.config.schema.meta_data import DATA_VARIANTS, own_data
from maml.app.config.schema.meta_model import OWN_MODEL_ADVICE, own_model
from maml.app.config.schema.run import RunConfig, Variants
from maml.errors import UserError
from maml.validation import check_choice, did_you_mean


class _Family(NamedTuple):
    label: str
    schema: type[RunConfig]
    variants: Variants


_FAMILIES = (_Family("meta-learning", MetaConfig, META_VARIANTS), _Family("GAN", GanConfig, GAN_VARIANTS))
_COMMAND_LINE_KEYS = ("inner_loop", "resume")


def check_config(config: DictConfig | Mapping[str, Any]) -> RunConfig:
    """Check every key, type and range, or raise a ``UserError`` that names the key at fault.

    The values go into a fresh schema, so a key that Hydra's ``+`` added is refused like any other typo.
    """
    try:
        values = OmegaConf.to_container(
            OmegaConf.create(cast(Any, config)), resolve=True, throw_on_missing=True
        )
        assert isinstance(values, dict)
        _settle_own_parts(values)
        family = _family_of(values)
        if family.schema is GanConfig:
            values = {key: v for key, v in values.items() if v is not None or key not in ("loss", "metrics")}
        schema = _empty_schema(values, family)
        return cast(RunConfig, OmegaConf.to_object(OmegaConf.merge(schema, values)))
    except ConfigKeyError as error:
        raise UserError(explain_unknown_key(str(error.full_key))) from error
    except MissingMandatoryValue as error:
        raise UserError(f"The config has no value for {error.full_key}.") from error
    except OmegaConfBaseException as error:
        raise UserError(f"{error.full_key or 'The config'}: {str(error).splitlines()[0]}") from error


def _settle_own_parts(values: dict[Any, Any]) -> None:
    """Put each section that may name a user's class into the form that the schema has."""
    for key in ("algorithm", "data", "loss"):
        if isinstance(section := values.get(key), dict) and section.get("_target_", "") is None:
            del section["_target_"]
    # model=pretrained sets data.size to null, whether or not the data has that key.
    if _name(values, "model") == "pretrained" and isinstance(data := values.get("data"), dict):
        kind = DATA_VARIANTS["custom"] if "_target_" in data else DATA_VARIANTS.get(_name(values, "data"))
        if data.get("size", 0) is None and not (kind and "size" in {key.name for key in fields(kind)}):
            del data["size"]
    if values.get("loss") == {}:
        values["loss"] = None
    for key, convert in (("model", own_model), ("data", own_data), ("algorithm", own_algorithm)):
        section = values.get(key)
        if (
            isinstance(section, dict)
            and "_target_" in section
            and _name(values, key) not in GAN_VARIANTS[key]
        ):
            values[key] = convert(section)
    if isinstance(section := values.get("algorithm"), dict):
        section.setdefault("name", "custom")


def explain_unknown_key(key: str) -> str:
    """Why ``key`` is not in a config: it belongs to another variant of its section, or it is a typo."""
    if key == "model._target_":
        return f"{key} does not go with a built-in model. {OWN_MODEL_ADVICE} A GAN takes model=gan_custom."
    if key in ("algorithm._target_", "data._target_"):
        return f"{key} goes with a meta-learning task. A GAN takes model=gan_custom and data=gan_dataset."
    if key.startswith("loss."):
        return f"{key} goes with a meta-learning task, as an argument of loss._target_. Add it as +{key}."
    if key.startswith(("metrics.", "callbacks.", "data.transform.", "data.train_transform.")):
        return f"{key} is not a key of this config. Add it as +{key}."
    if key == "model.state_dict":
        return f"{key} is not in your model file. Add it as +{key}."
    if key == "algorithm.augment":
        return f"{key} goes with a GAN task. With an algorithm file of your own, add it as +{key}."
    owners = _owners()
    argument = f" To pass it to a model._target_, write +{key}." if key.startswith("model.") else ""
    if owners.get(key):
        places = " or ".join(owners[key])
        return f"{key} is not a key of this config. It goes with {places}.{argument}"
    if key.rpartition(".")[0] in ("model.generator", "model.critic", "data.dataset"):
        return (
            f"{key} is not a key of this config. With model=gan_custom or data=gan_dataset, add it as +{key}."
        )
    # Someone who types steps=500 means trainer.steps.
    elsewhere = [known for known in owners if known.endswith(f".{key.rpartition('.')[2]}")]
    others = [known for known in (*owners, *_COMMAND_LINE_KEYS) if known != key]
    advice = f"Did you mean {' or '.join(elsewhere)}?" if elsewhere else did_you_mean(key, others)
    return f"There is no key {key}. {advice or '--help lists the keys.'}{argument}"


def _owners() -> dict[str, list[str]]:
    """Every key, and for those inside a section, the choices that have it."""
    owners: dict[str, list[str]] = {}
    for family in _FAMILIES:
        for section in fields(family.schema):
            owners[section.name] = []
            variants = family.variants.get(section.name, {"": section.type})
            having: dict[str, list[str]] = {}
            for name, kind in variants.items():
                for field in fields(kind) if is_dataclass(kind) else ():
                    having.setdefault(f"{section.name}.{field.name}", []).append(f"{section.name}={name}")
            for key, choices in having.items():
                places = [f"a {family.label} task"] if len(choices) == len(variants) else choices
                owners[key] = list(dict.fromkeys([*owners.get(key, ()), *places]))
    return owners


def _name(values: dict[Any, Any], section: str) -> Any:
    name = values[section].get("name") if isinstance(values.get(section), dict) else None
    return name if isinstance(name, str) else None


def _family_of(values: dict[Any, Any]) -> _Family:
    """The one that most sections belong to. A section of the other is named as the mistake."""
    members = [
        [
            section
            for section, names in family.variants.items()
            if _name(values, section) in names
            and (section, _name(values, section)) != ("algorithm", "custom")
        ]
        for family in _FAMILIES
    ]
    ours = max(range(len(_FAMILIES)), key=lambda index: len(members[index]))
    for family, sections in zip(_FAMILIES, members, strict=True):
        for section in (section for section in sections if section not in members[ours]):
            choices = ", ".join(_FAMILIES[ours].variants[section])
            raise UserError(
                f"{section}={_name(values, section)} goes with a {family.label} task, and this is a "
                f"{_FAMILIES[ours].label} task. Its choices are: {choices}."
            )
    return _FAMILIES[ours]


def _empty_schema(values: dict[Any, Any], family: _Family) -> DictConfig:
    """With each section of the variant that ``values`` names."""
    schema: DictConfig = OmegaConf.structured(family.schema)
    for field in (field for field in fields(family.schema) if is_dataclass(field.type)):
        section = values.get(field.name)
        if not isinstance(section, dict):
            keys = ", ".join(f"{field.name}.{inner.name}" for inner in fields(cast(type, field.type))[:3])
            raise UserError(f"{field.name} must be a section, with keys such as {keys}, not {section!r}.")
        kind = field.type
        variants = family.variants.get(field.name)
        if variants and field.name == "algorithm":  # Its name is only a label, and its keys say what it does.
            kind = variants.get("custom", kind) if "_target_" in section else kind
        elif variants:
            check_choice(f"{field.name}.name", section.get("name"), variants)
            kind = variants[section["name"]]
        schema[field.name] = OmegaConf.structured(kind)
    return schema
