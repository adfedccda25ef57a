"""Give the backward pass of a user's autograd Function the weights that its forward pass had.

An adjoint ODE solver or a reversible block calls its module again in `backward`. By then the module has its
own weights back, and the fast weights would get no gradient.
"""

import threading
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from maml import torch_private
from maml.policy.library_call import is_exact, library_call
from maml.policy.policy import Policy
from maml.state.edits import Edit, with_edits, with_tensors
from maml.state.held_weights import modules_behind, objects_behind
from maml.state.module_state import ModuleState
from maml.state.turns import Turn


def bind_functions(result: Any, first: int, modules: list[nn.Module], edits: list[Edit]) -> None:
    """Have each Function behind `result`, from node number `first` on, run its backward with `edits`."""
    policy, thread, exact = Policy.current(), threading.get_ident(), is_exact()

    def around(own: list[Edit], reached: list[nn.Module], backward: Callable[[], Any]) -> Any:
        def as_in_forward() -> Any:
            start = torch_private.next_node_number()
            with library_call(exact=exact), policy:
                gradients = with_edits(own, backward)
                if torch.is_grad_enabled():  # The backward pass may have applied Functions of its own.
                    bind_functions(gradients, start, modules, own)
            return gradients

        with Turn(modules, thread):
            return ModuleState(reached).restoring(as_in_forward)

    for node, function in _functions(result, first):
        # An edit's tensor may descend from this node. Held by the node, it would make a reference cycle.
        cut = partial(_detached_from, torch_private.node_number(node))
        own = [with_tensors(edit, cut) for edit in edits]
        reached = modules_behind([*vars(node).values(), function.backward])
        torch_private.wrap_backward(node, partial(around, own, reached))


def _detached_from(number: int, tensor: Tensor) -> Tensor:
    is_later = tensor.grad_fn is not None and torch_private.node_number(tensor.grad_fn) >= number
    return tensor.detach() if is_later else tensor


def _functions(result: Any, first: int) -> Iterator[tuple[Any, Any]]:
    waiting = [tensor.grad_fn for tensor in objects_behind([result], Tensor)]
    seen: set[Any] = {None}
    while waiting:
        node: Any = waiting.pop()
        if node not in seen and torch_private.node_number(node) >= first:
            seen.add(node)
            waiting += [source for source, _ in node.next_functions]
            function = torch_private.function_behind(node)
            if function is not None and not function.__module__.startswith(("maml.", "torch.")):
                yield node, function
