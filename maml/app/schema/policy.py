"""The ``policy`` section."""

import warnings
from dataclasses import dataclass, field, fields
from typing import Any

from maml.app.checks import as_path
from maml.choices import check_choice, suggest
from maml.errors import PolicyWarning, UserError
from maml.policy.pins import Pin
from maml.policy.plan import UnusablePlan, read
from maml.policy.policy import ROUTES, Policy, adopt_plan


@dataclass
class PolicyConfig:
    route: str
    # Checked by hand: OmegaConf's complaints about a list's items do not say which item.
    pins: Any = field(default_factory=list)
    plan: str | None = None

    def __post_init__(self) -> None:
        check_choice("policy.route", self.route, ROUTES)
        if self._pins() and self.route == "stock":
            raise UserError("policy.route=stock intercepts nothing, so policy.pins must be empty.")

    def build(self, *, deterministic: bool) -> Policy:
        policy = Policy(self.route, pins=self._pins(), deterministic=deterministic)
        if self.plan is not None:
            try:
                if self.route != "auto":
                    raise UnusablePlan(f"policy.route={self.route} leaves nothing to choose")
                adopt_plan(policy, read(as_path(self.plan)), self.plan)
            except UnusablePlan as reason:
                warnings.warn(f"Ignoring the kernel plan {self.plan}: {reason}.", PolicyWarning, stacklevel=2)
        return policy

    def _pins(self) -> list[Pin]:
        if not isinstance(self.pins, list) or not all(isinstance(pin, dict) for pin in self.pins):
            raise UserError(
                "policy.pins must be a list such as [{route: native, direction: weight_gradient}], "
                f"not {self.pins!r}."
            )
        return [_pin(f"policy.pins[{index}]", values) for index, values in enumerate(self.pins)]


def _pin(key: str, values: dict[Any, Any]) -> Pin:
    names = [known.name for known in fields(Pin)]
    for name in values:
        if name not in names:
            raise UserError(f"{key} has no field {name}. {suggest(str(name), names)}")
    if "route" not in values:
        raise UserError(f"{key} needs a route, as in {{route: native}}.")
    try:
        return Pin(**values)
    except UserError as error:
        spelling = " A config writes sizes as [null, 3, 256, 256]." if "None" in str(error) else ""
        raise UserError(f"{key}: {error}{spelling}") from error
