"""From a composed or stored config to a checked one."""

from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from typing import Any, NamedTuple, cast

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import ConfigKeyError, MissingMandatoryValue, OmegaConfBaseException

from maml.app.config.schema.gan import GAN_VARIANTS, GanConfig
from maml.app.config.schema.meta import META_VARIANTS, MetaConfig
from maml.app.config.schema.meta_data import DATA_VARIANTS
from maml.app.config.schema.meta_model import OWN_MODEL_ADVICE
from maml.app.config.schema.run import RunConfig, Variants
from maml.app.config.targets import check_target
from maml.errors import UserError
from maml.validation import check_choice, did_you_mean


class _Family(NamedTuple):
    label: str
    schema: type[RunConfig]
    variants: Variants


_FAMILIES = (_Family("meta-learning", MetaConfig, META_VARIANTS), _Family("GAN", GanConfig, GAN_VARIANTS))
_COMMAND_LINE_KEYS = ("inner_loop", "resume")
_OPTIONAL = ("model.state_dict", "algorithm.augment")
# These hold a user's own targets and their arguments.
_FREE_FORM = (
    *("metrics.", "callbacks.", "model.generator.", "model.critic."),
    *("data.transform.", "data.train_transform.", "data.dataset.", "data.validation.", "data.test."),
)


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
        family = max(_FAMILIES, key=lambda family: len(_sections_of(family, values)))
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
        kind = DATA_VARIANTS.get("custom" if "_target_" in data else _name(values, "data"))
        if data.get("size", 0) is None and "size" not in _keys(kind):
            del data["size"]
    for key in ("loss", "metrics"):  # A GAN's schema has neither.
        if key in values and values[key] in (None, {}):
            del values[key]
    for key in ("model", "data", "algorithm"):
        section, name = values.get(key), _name(values, key)
        if isinstance(section, dict) and "_target_" in section and name not in GAN_VARIANTS[key]:
            values[key] = _gather_arguments(key, section, name)
    if isinstance(section := values.get("algorithm"), dict):
        section.setdefault("name", "custom")


def _gather_arguments(key: str, section: dict[str, Any], name: Any) -> dict[str, Any]:
    """Hydra puts arguments beside a ``_target_``. The schema holds them in the one key ``arguments``."""
    check_target(key, section)
    variants = META_VARIANTS[key]
    ours, given = _keys(variants["custom"]), section.get("arguments", {})
    if not isinstance(given, dict):
        raise UserError(f"{key}.arguments must be a section of the class's arguments, not {given!r}.")
    if key == "model" and name != "custom":
        if name in variants:
            raise UserError(explain_unknown_key("model._target_"))
        ours.remove("name")
    if key == "data":  # It may have been written over a task's own, whose unset keys are no arguments.
        unset = {known for known in _keys(variants.get(name)) if not section.get(known)} - ours
        section = {known: value for known, value in section.items() if known not in unset}
        section = {"root": None, "ways": 5, "shots": 5, "queries": 5} | section
    arguments = given | {known: value for known, value in section.items() if known not in ours}
    kept = {known: value for known, value in section.items() if known in ours} | {"arguments": arguments}
    return kept if key == "algorithm" else kept | {"name": "custom"}


def explain_unknown_key(key: str) -> str:
    """Why ``key`` is not in a config: it belongs to another variant of its section, or it is a typo."""
    if key == "model._target_":
        return f"{key} does not go with a built-in model. {OWN_MODEL_ADVICE} A GAN takes model=gan_custom."
    if key in ("algorithm._target_", "data._target_"):
        return f"{key} goes with a meta-learning task. A GAN takes model=gan_custom and data=gan_dataset."
    if key.startswith("loss."):
        return f"{key} goes with a meta-learning task, as an argument of loss._target_. Add it as +{key}."
    owners = _owners()
    if key.startswith(_FREE_FORM):
        places = " or ".join(owners.get(".".join(key.split(".")[:2]), []))
        add = f"With {places}, add" if places else "Add"
        return f"{key} is not a key of this config. {add} it as +{key}."
    argument = f" To pass it to a model._target_, write +{key}." if key.startswith("model.") else ""
    if owners.get(key):
        advice = f" If a file of your own lacks it, add it as +{key}." if key in _OPTIONAL else argument
        return f"{key} is not a key of this config. It goes with {' or '.join(owners[key])}.{advice}"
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


def _keys(kind: type | None) -> set[str]:
    return {field.name for field in fields(kind)} if kind else set()


def _sections_of(family: _Family, values: dict[Any, Any]) -> set[str]:
    """The sections that name one of the family's variants. The family with the most is the config's."""
    return {section for section, names in family.variants.items() if _name(values, section) in names}


def _empty_schema(values: dict[Any, Any], family: _Family) -> DictConfig:
    """With each section of the variant that ``values`` names."""
    for other in _FAMILIES:
        for key in sorted(_sections_of(other, values) - _sections_of(family, values)):
            if (key, _name(values, key)) != ("algorithm", "custom"):
                raise UserError(
                    f"{key}={_name(values, key)} goes with a {other.label} task, and this is a "
                    f"{family.label} task. Its choices are: {', '.join(family.variants[key])}."
                )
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
