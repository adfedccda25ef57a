"""Let a batch of tasks call `requires_grad_` and `autograd.grad`, as physics-informed networks do.

Tasks are independent, so one `autograd.grad` on the whole tensors gives each task its own gradient. That
holds only for inputs with a task axis: in a tensor that tasks share, it would give the sum over tasks. Once
such a tensor is marked as an input, a copy for each task therefore takes its place in all later calls.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from maml import torch_private
from maml.errors import NotBatchable
from maml.policy.audit import FIRST_READERS, note_inputs
from maml.trees import map_tensors

_SHARED = "autograd.grad is taken in a tensor that tasks share"
_ADVICE = "take it in x.detach().requires_grad_(), or it may also run through the earlier inner steps"


class Replica(NamedTuple):
    """A shared tensor that was marked as an input, and the tasks' copies of it."""

    shared: Tensor
    copies: Tensor
    #: No autograd node with a lower number has `shared` behind it.
    first_node: int


def with_replicas(replicas: dict[int, Replica], arguments: Any) -> Any:
    """`arguments` with the tasks' copies in place of each marked tensor that they share."""
    return map_tensors(lambda t: replicas[id(t)].copies if id(t) in replicas else t, arguments)


def mark(axis: Any, tensor: Tensor, requires_grad: bool = True) -> Tensor:
    """`requires_grad_`, which `vmap` refuses."""
    whole, mapped = axis.unwrap(tensor)
    with torch_private.outside_transform(), torch_private.unintercepted():
        first_node = 0 if whole.requires_grad else torch_private.next_node_number()
        first_node = FIRST_READERS.setdefault(whole, first_node)  # It may have been marked and unmarked.
        whole.requires_grad_(requires_grad)
        if not requires_grad:
            axis.replicas.pop(id(tensor), None)
        elif mapped is None and id(tensor) not in axis.replicas:
            if torch_private.hooks_of(tensor):
                raise NotBatchable("an input that tasks share has a hook")
            with torch.enable_grad():
                copies = whole.expand(axis.tasks, *whole.shape).clone()
            FIRST_READERS[copies] = torch_private.node_number(copies.grad_fn)
            for written in (whole, copies):
                axis.forbid_writes(written, "an input that tasks share")
            copies = torch_private.wrap_batched(copies, 0, axis.level)
            axis.replicas[id(tensor)] = Replica(tensor, copies, first_node)
    return tensor


def _grad(axis: Any, func: Any, outputs: Any, inputs: Any, grad_outputs: Any = None, **settings: Any) -> Any:
    if torch_private.vmap_level() != axis.level:
        return NotImplemented
    if settings.get("is_grads_batched"):
        raise NotBatchable("autograd.grad is called with is_grads_batched")
    if not all(isinstance(tensor, Tensor) for tensor in (*outputs, *inputs)):
        raise NotBatchable("autograd.grad is given a GradientEdge")
    seeds = (None,) * len(outputs) if grad_outputs is None else grad_outputs
    seeds = (seeds,) if isinstance(seeds, Tensor) else tuple(seeds)
    wholes, axes = zip(*map(axis.unwrap, inputs), strict=True)
    with torch_private.outside_transform():
        with torch_private.unintercepted():
            # The function that `torch.func.vjp` returns has a graph of its own, above `vmap`.
            if any(torch_private.unwrapped(whole) is not whole for whole in wholes):
                return NotImplemented
            if not any(map(axis.is_mapped, (*outputs, *inputs, *seeds))):
                return NotImplemented
            if None in axes:
                raise NotBatchable(f"{_SHARED}, and which the pass has not marked; {_ADVICE}")
            if not all(whole.requires_grad for whole in wholes):  # No mode sees `Variable` mark a tensor.
                raise NotBatchable(f"autograd.grad is taken in a Variable or a constant; {_ADVICE}")
            with torch.enable_grad():
                ends = [axis.tasks_first(output) for output in outputs]
                seeds = [_seed(axis, end, seed) for end, seed in zip(ends, seeds, strict=True)]
            axis.check_differentiable(wholes)
            for replica in axis.replicas.values():
                if any(replica.copies is tensor for tensor in inputs):
                    note_inputs([replica.shared])
                    _check_only_path(ends, axis.unwrap(replica.copies)[0], replica)
        gradients = func(ends, wholes, seeds, **settings)
    axis.took_gradient = True
    return tuple(
        None if gradient is None else torch_private.wrap_batched(gradient, along, axis.level)
        for gradient, along in zip(gradients, axes, strict=True)
    )


def _seed(axis: Any, output: Tensor, given: Tensor | None) -> Tensor | None:
    """The tasks' `grad_outputs`. None is left where PyTorch must refuse it."""
    if given is not None:
        return axis.tasks_first(given)
    return torch.ones_like(output) if output.numel() == axis.tasks and output.is_floating_point() else None


def _check_only_path(outputs: list[Tensor], copies: Tensor, replica: Replica) -> None:
    """Raise if the outputs also depend on the shared tensor itself, as through earlier steps."""
    source = torch.autograd.graph.get_gradient_edge(replica.shared).node

    def is_last(node: Any) -> bool:
        return node is copies.grad_fn or torch_private.node_number(node) < replica.first_node

    if any(node is source for node in torch_private.nodes_behind(outputs, is_last=is_last)):
        raise NotBatchable(f"{_SHARED}, and which an earlier pass or scripted code has also read; {_ADVICE}")


def is_unused(generator: torch.Generator) -> bool:
    """Whether nothing has been drawn from `generator` since it was seeded."""
    with torch_private.unintercepted(), torch_private.untraced():
        seeded = torch.Generator(generator.device).manual_seed(generator.initial_seed())
        return torch.equal(seeded.get_state(), generator.get_state())


def _refuse(action: str, axis: Any, func: Any, *args: Any, **kwargs: Any) -> Any:
    raise NotBatchable(f"the model or the loss {action}")


MARKERS = frozenset((Tensor.requires_grad_, Tensor.requires_grad.__set__))  # type: ignore[attr-defined]
RULES: dict[Any, Callable[..., Any]] = {
    torch.autograd.grad: _grad,
    **dict.fromkeys(
        (Tensor.backward, torch.autograd.backward),
        partial(_refuse, "calls backward(), where torch.autograd.grad is batched"),
    ),
    **dict.fromkeys(
        (Tensor.register_hook, Tensor.register_post_accumulate_grad_hook, Tensor.retain_grad),
        partial(_refuse, "puts a hook on a tensor's gradient, or retains it"),
    ),
}
