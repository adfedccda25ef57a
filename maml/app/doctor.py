"""``maml doctor``. It reads its two keys itself, so that it runs where only PyTorch is installed."""

from collections.abc import Sequence

from maml.app.device import choose_device
from maml.choices import check_choice, suggest
from maml.diagnosis.doctor import examine
from maml.errors import UserError

_HELP = """Usage: maml doctor [device=auto|cpu|cuda|cuda:N] [full=auto|true|false]

Print versions, devices and flags. Then run five computations that are known to fail in stock PyTorch,
with it and on each route, and show pass or fail, time and the kernels that ran.

  device   auto takes CUDA where there is one
  full     whether to run every case at full size; auto does so on CUDA

The exit status is 0 if the route auto passed every case, and 1 if not."""


def main(arguments: Sequence[str]) -> int:
    if "-h" in arguments or "--help" in arguments:
        print(_HELP)
        return 0
    values = {"device": "auto", "full": "auto"}
    for argument in arguments:
        key, equals, value = argument.partition("=")
        if not equals:
            raise UserError(f"Cannot read {argument!r}. Write KEY=VALUE, such as device=cpu or full=true.")
        if key not in values:
            raise UserError(f"There is no key {key}. {suggest(key, values)}")
        values[key] = value
    full = values["full"].lower()
    check_choice("full", full, ("auto", "true", "false"))
    device = choose_device(values["device"])
    return 0 if examine(device, full=device.type == "cuda" if full == "auto" else full == "true") else 1
