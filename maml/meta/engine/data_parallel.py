"""Meta-gradients of a model in `DistributedDataParallel`.

That wrapper expects one call for each backward pass, and averages only the parameters inside it. So the
passes over the tasks bypass it, the finished gradient goes through it once, and whatever else is learnt
is averaged here.
"""

from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from maml import torch_private
from maml.functional.weights import Rebindable
from maml.state.edits import Edit, with_edits
from maml.trees import map_tensors


class DataParallel:
    """The `DistributedDataParallel` wrappers in a model. It is false if there is none."""

    def __init__(self, model: nn.Module) -> None:
        modules = model.modules() if dist.is_available() and dist.is_initialized() else ()
        self._wrappers = [module for module in modules if isinstance(module, DistributedDataParallel)]

    def __bool__(self) -> bool:
        return bool(self._wrappers)

    def bypass(self) -> list[Edit]:
        """Edits under which the wrappers do not communicate, as processes may differ in their passes."""
        return [(vars(wrapper), "forward", partial(_call_inside, wrapper)) for wrapper in self._wrappers]

    def wrapped_parameters(self) -> dict[Tensor, Tensor]:
        """For each wrapped parameter, a tensor whose gradient reaches it through the wrapper's averaging."""
        found: dict[Tensor, Tensor] = {}
        for wrapper in self._wrappers:
            parameters = [p for p in wrapper.module.parameters() if p.requires_grad]
            attributes = torch_private.replacing_attributes(
                lambda _, own=parameters: [p.clone() for p in own]
            )
            edits = [(vars(wrapper.module), key, value) for key, value in attributes.items()]
            found.update(zip(parameters, with_edits(edits, partial(wrapper, None)), strict=True))
        return found

    def averaged(self, tensors: list[Tensor]) -> list[Tensor]:
        """Each tensor's mean over the processes, in one all-reduce."""
        if not (tensors and self._wrappers):
            return tensors
        group, device = self._wrappers[0].process_group, self._wrappers[0].device
        joined = torch.cat([tensor.to_dense().reshape(-1).to(device) for tensor in tensors])
        joined /= dist.get_world_size(group)
        dist.all_reduce(joined, group=group)
        parts = joined.split([tensor.numel() for tensor in tensors])
        return [part.view(t.shape).to(t.device, t.dtype) for part, t in zip(parts, tensors, strict=True)]


def without_ddp(model: nn.Module) -> Rebindable:
    """A `Rebindable` of `model` in whose passes no `DistributedDataParallel` wrapper communicates."""
    return Rebindable(model, DataParallel(model).bypass() if isinstance(model, nn.Module) else ())


def _call_inside(wrapper: DistributedDataParallel, *args: Any, **kwargs: Any) -> Any:
    if wrapper.device_ids:
        args, kwargs = map_tensors(lambda tensor: tensor.to(wrapper.device), (args, kwargs))
    return wrapper.module(*args, **kwargs)
