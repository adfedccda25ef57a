"""From what each process found on its share to what one would have found on the whole batch."""

import torch
from torch import Tensor

from maml.training.distributed.processes import Processes
from maml.trees import upload


def combine(
    processes: Processes,
    weight: float,
    parameters: list[Tensor],
    scalars: list[Tensor],
    buffers: list[tuple[Tensor, Tensor]],
) -> tuple[list[Tensor], Tensor]:
    """Average gradients, ``scalars`` and ``buffers`` (each with its earlier value) in one all-reduce.

    Gradients and buffers change in place, and a missing gradient counts as zeros. Returns the scalars, and
    for each parameter the number of processes that had a gradient for it.
    """
    reached = [float(weight > 0 and parameter.grad is not None) for parameter in parameters]
    gradients = [_dense_gradient(parameter) for parameter in parameters]
    # Changes are averaged, not values: a mean of equal values may round, and a constant must stay as it is.
    moving = [(now, before.nan_to_num(0, 0, 0)) for now, before in buffers if _is_continuous(now)]
    # Counters and flags have no mean, so all take the first process's, byte by byte: a float holds that.
    discrete = [now for now, _ in buffers if not _is_continuous(now)]
    sent = [_bytes(now) if processes.first else torch.zeros_like(_bytes(now)) for now in discrete]
    sums = iter(
        processes.add_up(
            [*gradients, *(now - before for now, before in moving), *scalars],
            weight,
            [*sent, upload(torch.tensor(reached, dtype=torch.float32, device="cpu"), gradients[0].device)],
        )
    )
    for gradient in gradients:
        gradient.copy_(next(sums))
    for now, before in moving:
        now.copy_(before + next(sums))
    # Copies, as a view would keep the whole message alive until the metrics are logged.
    means = [next(sums).clone() for _ in scalars]
    for now in discrete:
        now.copy_(next(sums).to(torch.uint8).view(now.dtype).view(now.shape))
    return means, next(sums)


def _dense_gradient(parameter: Tensor) -> Tensor:
    if parameter.grad is None:
        parameter.grad = torch.zeros_like(parameter)
    elif parameter.grad.layout != torch.strided:
        parameter.grad = parameter.grad.to_dense()
    return parameter.grad


def _is_continuous(buffer: Tensor) -> bool:
    return buffer.is_floating_point() or buffer.is_complex()


def _bytes(buffer: Tensor) -> Tensor:
    return buffer.contiguous().view(-1).view(torch.uint8)
