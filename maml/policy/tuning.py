"""Measure the kernels for a shape that recurs, on the operands of a real call."""

from time import perf_counter

import torch
from torch import Tensor

from maml.kernels import definition
from maml.kernels.routes import CHANNELS_FIRST, CHANNELS_LAST, VENDOR, Kernel, kernels_for
from maml.kernels.settings import float32_precisions
from maml.kernels.shape import ConvShape
from maml.policy.fallback import refused
from maml.policy.site import Operands, Site

# A challenger must win by more than the clock's noise, and a hopeless one is not timed again.
_MARGIN = 0.9
_HOPELESS = (3.0, 1.5, 1.2, 1.2, 1.0)  # After each round.


def can_measure(shape: ConvShape, result: Tensor) -> bool:
    if shape.device.type not in ("cpu", "cuda") or type(result) is not Tensor:
        return False
    return not (shape.device.type == "cuda" and torch.cuda.is_current_stream_capturing())


def tune(site: Site, operands: Operands, result: Tensor) -> tuple[Tensor, dict[str, str]]:
    """Give `site` the fastest kernel that is right, given the `result` of its present one.

    Returns a right result, and the kernels that were dropped, each with its fault.
    """
    if not all(_informative(tensor) for tensor in operands[:2]):
        site.settled, site.calls = False, 0
        return result, {}
    survivors, result, dropped = _agreeing(site, operands, result)
    site.excluded |= dropped
    seconds = _race(site, _rivals(site, survivors), operands)
    if seconds:
        handicap = {
            kernel: time * (_MARGIN if kernel == site.kernel else 1) for kernel, time in seconds.items()
        }
        site.kernel = min(handicap, key=handicap.__getitem__)
        site.milliseconds = {kernel.name: round(time * 1e3, 4) for kernel, time in seconds.items()}
        site.reason = f"measured: {describe_times(site.milliseconds)}"
    return result, dropped


def describe_times(milliseconds: dict[str, float]) -> str:
    fastest = sorted(milliseconds.items(), key=lambda item: item[1])[:2]
    return ", ".join(f"{name} {time:.3g} ms" for name, time in fastest)


def _informative(tensor: Tensor) -> bool:
    """Kernels cannot be told apart on zeros or NaNs."""
    return 0 < _largest(tensor) < float("inf")


def _largest(tensor: Tensor) -> float:
    return float(torch.maximum(tensor.amax(), -tensor.amin()))


def _candidates(site: Site) -> list[Kernel]:
    shape, direction, _ = site.key
    conv, matmul = float32_precisions(shape.device)
    # The native kernels round as matrix products do, which the user may have allowed for those alone.
    coarser = shape.dtype == torch.float32 and matmul not in ("ieee", conv)
    return [
        kernel
        for kernel in kernels_for(shape, direction)
        if kernel != site.kernel
        and kernel.name not in site.excluded
        and not (coarser and kernel.route == "native")
    ]


def _attempt(site: Site, kernel: Kernel, operands: Operands) -> Tensor | None:
    try:
        return site.run(kernel, operands)
    except Exception as error:
        if refused(site, kernel, error) is None:
            raise
        return None


def _agreeing(site: Site, operands: Operands, result: Tensor) -> tuple[list[Kernel], Tensor, dict[str, str]]:
    """Run each candidate once, which also warms it up. `result` is the answer that `agreed` share."""
    agreed, dropped = [site.kernel], dict[str, str]()
    tolerance = _tolerance(site.key.shape)
    for kernel in _candidates(site):
        other = _attempt(site, kernel, operands)
        if other is None:
            continue
        gap = (other - result).abs_().nan_to_num_(nan=float("inf"))
        scale = min(_largest(result), _largest(other), key=lambda value: (value != value, value))
        if float(gap.amax()) <= tolerance * scale:
            agreed.append(kernel)
            continue
        # A vote would not do: three of the candidates are one library.
        index = tuple(int(i) for i in torch.unravel_index(gap.argmax(), gap.shape))
        terms = definition.terms(site.key.shape, site.key.direction, operands.a, operands.b, index)
        exact = float(terms.sum()) + (0.0 if operands.bias is None else float(operands.bias[index[1]]))
        # Where terms cancel, rounding is relative to them and not to their sum.
        allowed = tolerance * max(scale, float(terms.norm()), abs(exact)) / 2
        ours, theirs = (abs(float(values[index]) - exact) for values in (result, other))
        if ours <= allowed and theirs <= allowed:
            agreed.append(kernel)
        elif theirs < ours or ours != ours:
            dropped |= {loser.name: _fault(result[index], exact) for loser in agreed}
            agreed, result = [kernel], other
        else:
            dropped[kernel.name] = _fault(other[index], exact)
    return agreed, result, dropped


def _fault(value: Tensor, exact: float) -> str:
    return f"its numbers disagree: it gave {float(value):.6g} where the definition gives {exact:.6g}"


def _tolerance(shape: ConvShape) -> float:
    if shape.dtype == torch.float64:
        return 1e-9
    full = shape.dtype == torch.float32 and float32_precisions(shape.device) == ("ieee", "ieee")
    return 1e-3 if full else 5e-2


def _rivals(site: Site, kernels: list[Kernel]) -> list[Kernel]:
    """On a CPU, a copy to the same layout can beat the vendor's own kernel only by the clock's noise."""
    shape = site.key.shape
    same = CHANNELS_LAST if shape.channels_last else CHANNELS_FIRST
    pointless = shape.device.type == "cpu" and VENDOR in kernels
    return [kernel for kernel in kernels if not (pointless and kernel == same)]


def _race(site: Site, kernels: list[Kernel], operands: Operands) -> dict[Kernel, float]:
    """Each kernel's best time, over interleaved rounds."""
    device, best = site.key.shape.device, dict[Kernel, float]()
    for hopeless in _HOPELESS:
        for kernel in kernels:
            start = _now(device)
            if _attempt(site, kernel, operands) is not None:
                best[kernel] = min(best.get(kernel, float("inf")), _now(device) - start)
        kernels = [kernel for kernel in best if best[kernel] <= hopeless * min(best.values())]
        if len(kernels) < 2:
            break
    return best


def _now(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return perf_counter()
