"""Measure the kernels for a shape that recurs, on the operands of a real call."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial
from time import perf_counter
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from maml.cuda_graphs import capture, own_stream, warm_up
from maml.errors import one_line
from maml.kernels.comparison import is_capturing
from maml.kernels.kernel import Kernel
from maml.kernels.refusals import is_healthy
from maml.kernels.routes import CHANNELS_FIRST, CHANNELS_LAST, VENDOR, kernels_for
from maml.kernels.settings import float32_precisions
from maml.kernels.shape import ConvShape, Shape
from maml.ops.context import Call
from maml.policy.fallback import Obstacle, refused
from maml.policy.site import Site
from maml.torch_private import fx_tracing

T = TypeVar("T")

_CALLS_IN_A_GRAPH = 10
# A challenger must win by more than the clock's noise, and a hopeless one is not timed again.
_MARGIN = 1.11
_HOPELESS = (3.0, 1.5, 1.2, 1.2, 1.0)  # After each round: this many times the best time.
# While the host is the limit, a kernel may keep the device this many times as long as the best, for free.
_SLACK_OF_AN_IDLE_DEVICE = 2.0
# A compiled GPU kernel's launch from Python takes some tens of microseconds, so it cannot repay its build
# where the host is the limit and the present launch is as brief as this.
_BRIEF_LAUNCH_SECONDS = 1e-4


def can_measure(call: Call) -> bool:
    tensors = [tensor for tensor in call.operands if tensor is not None]
    if fx_tracing() or not all(
        type(t) in (Tensor, nn.Parameter) and (t.is_cpu or t.is_cuda) for t in tensors
    ):
        return False
    return not is_capturing(tensors[0].device)


def is_idle(device: torch.device) -> bool:
    """Whether a GPU has finished all that it was given. Asking would break a graph's capture."""
    return not is_capturing(device) and torch.cuda.current_stream(device).query()


@dataclass
class Findings:
    """What tuning has found so far. Tuning is optional, so these still hold whatever ends it."""

    # An answer that no kernel has proved wrong.
    result: Any
    # Kernels that gave a wrong answer, and kernels that could not be tried, by name and with the reason.
    dropped: dict[str, str] = field(default_factory=dict)
    failed: dict[str, str] = field(default_factory=dict)


def tune(site: Site, call: Call, result: Tensor | None, obstacle: Obstacle) -> Findings:
    """Give `site` the fastest kernel that is right. `result` is its present one's, if that has run."""
    found = Findings(result)
    try:
        if all(_informative(tensor) for tensor in call.operands[:2] if tensor is not None):
            found.result = call.trial(site.kernel) if result is None else result
            agreed = _agreeing(site, _candidates(site, obstacle, found), call, found)
            _choose(site, _race(site, _rivals(site, agreed), call, found))
        else:
            # Reading the operands waits for the device, so each try comes twice as late as the last.
            site.settled, site.tune_at = False, 2 * site.calls
    except Exception as error:  # Comparing takes memory too.
        _give_up("comparing", error, site, found)
    return found


def _choose(site: Site, seconds: dict[Kernel, float]) -> None:
    if seconds:
        favourite = next((kernel for kernel in seconds if kernel.head_start > 1), site.kernel)
        lead = max(favourite.head_start, _MARGIN)
        site.kernel = min(seconds, key=lambda kernel: seconds[kernel] / (lead if kernel == favourite else 1))
        site.milliseconds = {kernel.name: round(time * 1e3, 4) for kernel, time in seconds.items()}
        site.reason = (
            f"measured{' on the host' * site.host_is_the_limit}: {describe_times(site.milliseconds)}"
        )


def _give_up(name: str, error: Exception, site: Site, found: Findings) -> None:
    if not is_healthy(site.key.shape.device):  # A broken device runs nothing more, so the user must see why.
        raise error
    found.failed[name] = one_line(error)[:120] or type(error).__name__


def describe_times(milliseconds: dict[str, float]) -> str:
    fastest = sorted(milliseconds.items(), key=lambda item: item[1])[:2]
    return ", ".join(f"{name} {time:.3g} ms" for name, time in fastest)


def _informative(tensor: Tensor) -> bool:
    """Whether `tensor` can tell kernels apart, which zeros and NaNs cannot."""
    return 0 < _largest(tensor) < float("inf")


def _largest(tensor: Tensor) -> float:
    tensor = tensor.detach()
    return float(torch.maximum(tensor.amax(), -tensor.amin()))


def _candidates(site: Site, obstacle: Obstacle, found: Findings) -> list[Kernel]:
    shape = site.key.shape
    conv, matmul = float32_precisions(shape.device)
    # The native route may round as matrix products do, which the user may have allowed for those alone.
    coarser = isinstance(shape, ConvShape) and shape.dtype == torch.float32 and matmul not in ("ieee", conv)
    unbeatable = site.host_is_the_limit and site.briefest < _BRIEF_LAUNCH_SECONDS
    kernels = [
        kernel
        for kernel in kernels_for(shape)
        if kernel != site.kernel
        and not (unbeatable and kernel.compiled)
        and kernel.name not in site.excluded
        and not (coarser and kernel.route == "native")
    ]
    for kernel in kernels.copy():
        if reason := obstacle(kernel):
            kernels.remove(kernel)
            found.failed[f"the {kernel.name} kernel"] = reason
    return kernels


def _attempt(site: Site, kernel: Kernel, call: Call, found: Findings) -> Tensor | None:
    try:
        return call.trial(kernel)
    except Exception as error:
        if refused(site, kernel, error) is None:
            _give_up(f"the {kernel.name} kernel", error, site, found)
        return None


def _agreeing(site: Site, candidates: list[Kernel], call: Call, found: Findings) -> list[Kernel]:
    """Run each candidate once, which also warms it up. Gives those that share the answer in `found`."""
    agreed, tolerance = [site.kernel], tolerance_of(site.key.shape)
    for kernel in candidates:
        result, other = found.result, _attempt(site, kernel, call, found)
        if other is None:
            continue
        gap = (other - result).abs_().nan_to_num_(nan=float("inf"))
        scale = min(_largest(result), _largest(other), key=lambda value: (value != value, value))
        if float(gap.amax()) <= tolerance * scale:
            agreed.append(kernel)
        else:
            index = tuple(int(i) for i in torch.unravel_index(gap.argmax(), gap.shape))
            agreed = _referee(site, call, found, agreed, (kernel, other), index, tolerance, scale)
        del result, other, gap  # Before the next candidate needs the memory.
    return agreed


def _referee(
    site: Site,
    call: Call,
    found: Findings,
    agreed: list[Kernel],
    challenger: tuple[Kernel, Tensor],
    index: tuple[int, ...],
    tolerance: float,
    scale: float,
) -> list[Kernel]:
    """The kernels that are right at `index`. A vote would not do: three of the candidates are one library."""
    (kernel, other), result = challenger, found.result
    exact, terms = call.exact(index)
    # Where terms cancel, rounding is relative to them and not to their sum.
    allowed = tolerance * max(scale, terms, abs(exact)) / 2
    ours, theirs = (abs(float(values[index]) - exact) for values in (result, other))
    if ours <= allowed and theirs <= allowed:
        return [*agreed, kernel]
    if theirs < ours or ours != ours:
        found.dropped |= {loser.name: _fault(result[index], exact) for loser in agreed}
        found.result, site.kernel, agreed = other, kernel, [kernel]
    else:
        found.dropped[kernel.name] = _fault(other[index], exact)
    site.excluded |= found.dropped
    return agreed


def _fault(value: Tensor, exact: float) -> str:
    return f"its numbers disagree: it gave {float(value):.6g} where the definition gives {exact:.6g}"


def tolerance_of(shape: Shape) -> float:
    if shape.dtype == torch.float64:
        return 1e-9
    full = shape.dtype == torch.float32 and float32_precisions(shape.device) == ("ieee", "ieee")
    return 1e-3 if full else 5e-2


def _rivals(site: Site, kernels: list[Kernel]) -> list[Kernel]:
    """The kernels worth timing. On a CPU, a copy to the same layout could win only by the clock's noise."""
    shape = site.key.shape
    same = CHANNELS_LAST if isinstance(shape, ConvShape) and shape.channels_last else CHANNELS_FIRST
    pointless = shape.device.type == "cpu" and VENDOR in kernels
    return [kernel for kernel in kernels if not (pointless and kernel == same)]


def _race(site: Site, kernels: list[Kernel], call: Call, found: Findings) -> dict[Kernel, float]:
    """Each kernel's best time, over interleaved rounds. Where the host is the limit, that is its time."""
    device, best, on_host = site.key.shape.device, dict[Kernel, float](), dict[Kernel, float]()
    graphs = (
        _graphs(site, kernels, call, found) if site.recurs and device.type == "cuda" and kernels[1:] else {}
    )

    def runs(kernel: Kernel) -> bool:
        return _attempt(site, kernel, call, found) is not None

    slack = _SLACK_OF_AN_IDLE_DEVICE if site.host_is_the_limit else 1
    for hopeless in _HOPELESS:
        for kernel in kernels:
            if graphs:
                seconds = launch = _seconds(device, graphs[kernel])[0] / _CALLS_IN_A_GRAPH
            else:
                seconds, launch, ran = _seconds(device, partial(runs, kernel))
                if not ran:
                    continue
            best[kernel] = min(best.get(kernel, seconds), seconds)
            on_host[kernel] = min(on_host.get(kernel, launch), launch)
        kernels = [kernel for kernel in best if best[kernel] <= max(hopeless, slack) * min(best.values())]
        if len(kernels) < 2:
            break
    return {kernel: on_host[kernel] for kernel in kernels} if site.host_is_the_limit else best


def _graphs(
    site: Site, kernels: list[Kernel], call: Call, found: Findings
) -> dict[Kernel, Callable[[], None]]:
    """A CUDA graph of several calls for each kernel, or none if one cannot be captured.

    A compiled step is replayed without the host, whose time would hide kernels of 10 to 100 microseconds.
    """

    def repeated(kernel: Kernel) -> None:
        for _ in range(_CALLS_IN_A_GRAPH):
            call.trial(kernel)

    try:
        with torch.cuda.device(site.key.shape.device):
            stream = _timing_stream(site.key.shape.device)
            return {
                k: capture(partial(repeated, k), warm_up(partial(call.trial, k), stream))[1] for k in kernels
            }
    except Exception as error:
        _give_up("timing in a CUDA graph", error, site, found)
        return {}


@cache
def _timing_stream(device: torch.device) -> torch.cuda.Stream:
    """One for all timing, as cuBLAS keeps a workspace of many megabytes for each stream that it has seen."""
    return own_stream(device)


def _seconds(device: torch.device, run: Callable[[], T]) -> tuple[float, float, T]:
    """The time until `run`'s work is done, the time until it returns, and its result."""
    stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
    if stream is not None:
        stream.synchronize()  # An idle GPU's events then include the host's time to launch.
        first = stream.record_event(torch.cuda.Event(enable_timing=True))
    start = perf_counter()
    result = run()
    on_host = perf_counter() - start
    if stream is None:
        return on_host, on_host, result
    last = stream.record_event(torch.cuda.Event(enable_timing=True))
    last.synchronize()
    return first.elapsed_time(last) / 1e3, on_host, result
