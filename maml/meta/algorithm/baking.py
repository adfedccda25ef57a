"""Copy an adapted model into an ordinary module, with running statistics for its batch norms."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from maml.errors import UserError
from maml.functional.weights import Tensors, copy_module
from maml.meta.algorithm.batch_norm import batch_norms, batch_statistics, has_statistics
from maml.meta.algorithm.batch_norm_calls import OnBatchStatistics
from maml.meta.algorithm.learnt import MetaParameters
from maml.randomness import RandomState, torch_streams
from maml.state.edits import eval_edits, with_edits


def with_values(model: nn.Module, values: Tensors, share_frozen: bool = False) -> nn.Module:
    """A copy of `model` that holds `values` by name. It shares nothing, or only the frozen weights."""
    frozen = {name: p for name, p in model.named_parameters() if share_frozen and not p.requires_grad}
    # A `start` may have given a frozen weight a value of the task's own.
    shared = {name: p for name, p in frozen.items() if values.get(name, p).data_ptr() == p.data_ptr()}
    module = copy_module(model, shared.values())
    for name, tensor in (*module.named_parameters(), *module.named_buffers()):
        if name in shared:
            continue
        value = values.get(name, tensor).detach()
        if isinstance(tensor, nn.Parameter):  # Fast weights may be wider than the model's.
            value = value.to(tensor.dtype)
        # Not copied into, since a buffer may have been replaced by one of another shape.
        tensor.data = value.clone(memory_format=torch.contiguous_format)
    return module


@torch.no_grad()
def add_offsets(module: nn.Module, learnt: MetaParameters, steps: int) -> None:
    """Give batch norm the scale and shift that it has after `steps` inner steps."""
    for name, layer in batch_norms(module).items():
        if (tables := learnt.norm(name)) is not None:
            for key, offset in tables.offsets(steps).items():
                own = getattr(layer, key)
                own.data = own.clone().add_(offset)  # The user's model may share its memory.


def bake_running(module: nn.Module, learnt: MetaParameters, steps: int) -> None:
    for name, layer in batch_norms(module).items():
        if (tables := learnt.norm(name)) is not None:
            _keep(layer, *tables.statistics(steps))


def bake_support(module: nn.Module, run_support: Callable[[nn.Module], object], *, every_layer: bool) -> None:
    """Make the support set's statistics the running ones: of every layer, or of those that use a batch's."""
    norms = batch_norms(module).values()
    layers = [layer for layer in norms if every_layer or layer.training or not has_statistics(layer)]
    if not layers:
        return
    called: list[nn.Module] = []
    faults: set[str] = set()

    def measure(layer: nn.Module, args: Any, kwargs: Any) -> None:
        var, mean = batch_statistics((*args, *kwargs.values())[0].detach())
        _keep(layer, mean, var)
        if layer in called:
            faults.add("a batch norm layer is called more than once, and can keep only one call's statistics")
        called.append(layer)

    with ExitStack() as stack:
        for layer in layers:
            stack.enter_context(layer.register_forward_pre_hook(measure, with_kwargs=True))
        functional = "the model calls batch_norm itself, which still uses each batch's statistics"
        stack.enter_context(OnBatchStatistics(module, lambda: faults.add(functional)))
        stack.enter_context(RandomState(torch_streams(module.parameters())))
        with_edits(eval_edits(module.modules()), lambda: run_support(module))
    if faults:
        raise UserError(
            f"A plain module would differ from the adapted model: {min(faults)}. Call the adapted model "
            "itself, or give each call a batch norm layer of its own."
        )


def _keep(layer: Any, mean: Tensor, var: Tensor) -> None:
    like = next(layer.parameters(), mean)
    layer.running_mean, layer.running_var = (value.detach().to(like, copy=True) for value in (mean, var))
    layer.track_running_stats = True
    if layer.num_batches_tracked is None:
        layer.num_batches_tracked = torch.ones((), dtype=torch.long, device=mean.device)
