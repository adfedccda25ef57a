"""Kernel plans: what a policy has learnt, as plain data and as JSON."""

import json
import platform
from collections.abc import Container, Iterable
from dataclasses import asdict
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import torch

from maml.atomic import atomic_write
from maml.errors import UserError
from maml.kernels.routes import COMPILER_VERSIONS, KERNEL_ROUTES, kernels_for, kernels_in_pieces
from maml.kernels.settings import Settings
from maml.kernels.shape import ALL_DIRECTIONS, OPERATORS
from maml.policy.pins import Pin
from maml.policy.site import Key, Site
from maml.policy.tuning import describe_times

FORMAT_VERSION = 1
# Kernels that plans may name, and that no longer exist.
_RETIRED = ("gather", "batch-last", "batch-channels-last")


class KernelPlan(NamedTuple):
    route: str
    pins: list[Pin]
    sites: list[Site]


class UnusablePlan(Exception):
    """The plan is stale or damaged."""


def encode(plan: KernelPlan) -> dict[str, Any]:
    devices = sorted({str(site.key.shape.device) for site in plan.sites})
    named = {name for site in plan.sites for name in (site.kernel.name, *site.milliseconds, *site.excluded)}
    return {
        "format_version": FORMAT_VERSION,
        "libraries": _libraries(devices, named),
        "devices": {device: _hardware(torch.device(device)) for device in devices},
        "route": plan.route,
        "pins": [asdict(pin) for pin in plan.pins],
        "choices": [_encode_site(site) for site in plan.sites],
    }


def decode(data: Any) -> KernelPlan:
    try:
        if data["format_version"] != FORMAT_VERSION:
            raise UnusablePlan(
                f"its format is {data['format_version']!r}, and this version reads {FORMAT_VERSION}"
            )
        hardware = {device: _hardware(torch.device(device)) for device in data["devices"]}
        here = _libraries(hardware, data["libraries"]) | hardware
        there = data["libraries"] | data["devices"]
        for name, value in here.items():
            if there[name] != value:
                raise UnusablePlan(
                    f"it is stale: it was made with {name} {there[name]}, and here that is {value}"
                )
        # A choice that only followed a rule is left to today's rules.
        sites = [
            _decode_site(choice, settings) for choice in data["choices"] for settings in _settings(choice)
        ]
        sites = [site for site in sites if site.milliseconds or site.excluded]
        if data["route"] not in ("auto", *KERNEL_ROUTES, "stock") or (
            data["route"] == "stock" and data["pins"]
        ):
            raise ValueError(f"the route cannot be {data['route']!r}")
        return KernelPlan(data["route"], [Pin(**pin) for pin in data["pins"]], sites)
    except (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise UnusablePlan(f"it is damaged ({type(error).__name__}: {error})") from error


def write(path: Path, data: dict[str, Any]) -> None:
    """One choice per line, so that a plan can be read and compared."""
    head = "".join(
        f" {json.dumps(key)}: {json.dumps(value)},\n" for key, value in data.items() if key != "choices"
    )
    choices = ",\n".join(f"  {json.dumps(choice)}" for choice in data["choices"])
    with atomic_write(path) as file:
        file.write(f'{{\n{head} "choices": [\n{choices}\n ]\n}}\n'.encode())


def read(path: Path) -> Any:
    try:
        # Given bytes, `json` recognises UTF-16 and byte-order marks.
        return json.loads(path.read_bytes())
    except OSError as error:
        raise UserError(f"Cannot read the kernel plan {path}: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise UnusablePlan(f"it is damaged (not JSON: {error})") from error


def _libraries(devices: Iterable[str], named: Container[str]) -> dict[str, Any]:
    """The versions on which choices for these devices depend, with those of the `named` compilers."""
    compilers = {name: version() for name, version in COMPILER_VERSIONS.items() if name in named}
    # oneDNN is built into torch, but cuDNN is loaded from wherever it is found.
    # Asking for its version starts CUDA, and raises if it does not suit a GPU that a CPU run never uses.
    on_cuda = any(device.startswith("cuda") for device in devices) and torch.cuda.is_available()
    cudnn = torch.backends.cudnn.version() if on_cuda else None
    return {"torch": str(torch.__version__), "cuda": torch.version.cuda, "cudnn": cudnn} | compilers


def _hardware(device: torch.device) -> str:
    if device.type == "cuda":
        present = (device.index or 0) < torch.cuda.device_count()
        return torch.cuda.get_device_name(device) if present else "absent"
    if device.type != "cpu":
        return device.type
    name = platform.processor() or platform.machine()
    if (info := Path("/proc/cpuinfo")).exists():
        lines = info.read_text().splitlines()
        name = next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), name)
    return f"{name} ({torch.backends.cpu.get_cpu_capability()})"


def _encode_site(site: Site) -> dict[str, Any]:
    shape, direction, settings = site.key
    names = {"dtype": str(shape.dtype).removeprefix("torch."), "device": str(shape.device)}
    fields = {
        name: list(value) if isinstance(value, tuple) else value for name, value in shape._asdict().items()
    }
    return {
        "operator": next(name for name, kind in OPERATORS.items() if isinstance(shape, kind)),
        "direction": direction,
        "route": site.kernel.route,
        "kernel": site.kernel.name,
        "shape": fields | names,
        "settings": settings._asdict(),
        "milliseconds": dict(site.milliseconds),
        "excluded": dict(site.excluded),
        "fallback": site.fallback,
    }


def _settings(choice: dict[str, Any]) -> list[Settings]:
    """The settings under which a choice holds. On a GPU, it holds for both values of one that it omits."""
    given, shape = choice["settings"], choice["shape"]
    open_ones = ["eager", *["conv_tf32", "matmul_tf32"] * (shape["dtype"] == "float32")]
    omitted = [name for name in open_ones if name not in given and shape["device"].startswith("cuda")]
    values = product((False, True), repeat=len(omitted))
    return [Settings(**given, **dict(zip(omitted, each, strict=True))) for each in values]


def _decode_site(data: dict[str, Any], settings: Settings) -> Site:
    fields: Any = {
        name: tuple(map(int, v)) if isinstance(v, list) else v for name, v in data["shape"].items()
    }
    shape = OPERATORS[data.get("operator", "convolution")](
        **fields | {"dtype": getattr(torch, fields["dtype"]), "device": torch.device(fields["device"])}
    )
    direction = data["direction"]
    if direction not in ALL_DIRECTIONS or not isinstance(shape.dtype, torch.dtype):
        raise ValueError(f"there is no direction {direction!r} for dtype {fields['dtype']!r}")
    kernels = {(k.route, k.name): k for k in (*kernels_for(shape), *kernels_in_pieces(shape))}
    milliseconds = {name: float(time) for name, time in data["milliseconds"].items() if name not in _RETIRED}
    if retired := data["kernel"] in _RETIRED:
        # The runner-up stands in, until the shape is measured again.
        allowed = [k for k in kernels.values() if k.name not in data["excluded"] and not k.compiled]
        kernel = min(allowed, key=lambda k: milliseconds.get(k.name, float("inf")))
    elif (data["route"], data["kernel"]) in kernels:
        kernel = kernels[data["route"], data["kernel"]]
    else:
        raise ValueError(f"the route {data['route']!r} has no kernel {data['kernel']!r} for {shape}")
    key = Key(shape, direction, settings)
    hash(key)
    return Site(
        key,
        kernel,
        f"plan: {describe_times(milliseconds) or 'another kernel refused'}",
        fallback=bool(data["fallback"]),
        settled=bool(milliseconds) and not retired,
        excluded={name: str(text) for name, text in data["excluded"].items()},
        milliseconds=milliseconds,
    )
