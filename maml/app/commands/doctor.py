"""``maml doctor``. It runs where only PyTorch is installed."""

from collections.abc import Sequence
from dataclasses import dataclass

from maml.app.config.arguments import read_arguments
from maml.app.config.device import choose_device
from maml.diagnosis.doctor.examination import examine
from maml.validation import check_choice

HELP = """Usage: maml doctor [device=auto|cpu|cuda|cuda:N] [full=auto|true|false]

Print versions, devices and flags. Then run five computations that are known to fail in stock PyTorch,
with it and on each route, and show pass or fail, time and the kernels that ran.

  device   auto takes CUDA where there is one
  full     whether to run every case at full size; auto does so on CUDA

The exit status is 0 if the route auto passed every case, and 1 if not."""


@dataclass(frozen=True)
class _Options:
    device: str = "auto"
    full: str = "auto"


def main(arguments: Sequence[str]) -> int:
    options = read_arguments(_Options, arguments)
    full = options.full.lower()
    check_choice("full", full, ("auto", "true", "false"))
    device = choose_device(options.device)
    return 0 if examine(device, full=device.type == "cuda" if full == "auto" else full == "true") else 1
