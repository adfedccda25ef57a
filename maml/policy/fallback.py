"""When a kernel refuses, move that one call on to the next."""

from collections.abc import Callable, Iterator
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from maml.errors import KernelError, one_line
from maml.kernels import buffers
from maml.kernels.kernel import Kernel
from maml.kernels.refusals import Refusal, classify
from maml.kernels.routes import kernels_for, kernels_in_pieces
from maml.ops.context import Call
from maml.policy.site import Site

# Gives the reason for which a kernel may not run the call at hand, if there is one.
Obstacle = Callable[[Kernel], str | None]


class KernelOutOfMemoryError(KernelError, torch.OutOfMemoryError):
    """No kernel ran, and some lacked memory, so that a caller's out-of-memory handling still applies."""


class Refused(NamedTuple):
    kernel: Kernel
    kind: Refusal
    # The error's text alone, as its traceback would keep the failed kernel's memory.
    text: str


def refused(site: Site, kernel: Kernel, error: Exception) -> Refused | None:
    """The refusal that `error` amounts to, if any. A lasting one is remembered."""
    kind = classify(error, site.key.shape.device)
    if kind is None:
        return None
    text = one_line(error) or type(error).__name__
    if kind is Refusal.UNSUPPORTED and not site.forced:
        site.excluded[kernel.name] = text
    if kind is Refusal.OUT_OF_MEMORY:
        buffers.release_blocks()
    return Refused(kernel, kind, text)


def next_that_runs(
    site: Site, call: Call, first: Refused, obstacle: Obstacle
) -> tuple[Kernel, Tensor, list[Refused]]:
    """The first kernel in line that takes the call, its result, and the refusals on the way."""
    refusals = [first]
    for kernel in in_order(site):
        if kernel.name == first.kernel.name or kernel.name in site.excluded or obstacle(kernel):
            continue
        try:
            return kernel, call.run(kernel), refusals
        except Exception as error:
            refusal = refused(site, kernel, error)
            if refusal is None:
                raise
            refusals.append(refusal)
    raise _exhausted(site, refusals)


def forced_failure(site: Site, refusal: Refused) -> KernelError:
    shape, direction, _ = site.key
    kind = KernelOutOfMemoryError if refusal.kind is Refusal.OUT_OF_MEMORY else KernelError
    return kind(
        f"The {refusal.kernel.route} route refused the {direction} of {shape}: {refusal.text}\n"
        f"That route is {site.reason}, so no other was tried. The route 'auto' would move on."
    )


def in_order(site: Site) -> Iterator[Kernel]:
    """The kernels in the order of fallback. Nothing is compiled for one call while another kernel may do."""
    whole = sorted(kernels_for(site.key.shape), key=lambda kernel: kernel.compiled)
    return chain(whole, kernels_in_pieces(site.key.shape))


def _exhausted(site: Site, refusals: list[Refused]) -> KernelError:
    shape, direction, _ = site.key
    said = site.excluded | {refusal.kernel.name: refusal.text for refusal in refusals}
    by_answer: dict[tuple[str, str], list[str]] = {}
    for kernel in in_order(site):
        if kernel.name in said:
            by_answer.setdefault((kernel.route, said[kernel.name]), []).append(kernel.name)
    lines = [f"  {route} ({'; '.join(names)}): {text}" for (route, text), names in by_answer.items()]
    out_of_memory = any(refusal.kind is Refusal.OUT_OF_MEMORY for refusal in refusals)
    kind = KernelOutOfMemoryError if out_of_memory else KernelError
    return kind("\n".join([f"Every route refused the {direction} of {shape}:", *lines]))
