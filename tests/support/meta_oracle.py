"""MAML written out task by task in stock PyTorch, sharing no code with `maml.meta`."""

from copy import deepcopy

import torch
import torch.nn.functional as F

import maml
from tests.support.recipes import RECIPES, WITH_PROTOTYPES

# The algorithms that need no classes.
FOR_REGRESSION = [name for name in RECIPES if name not in WITH_PROTOTYPES]
TOLERANCE = {"rtol": 1e-9, "atol": 1e-11}


def clone_with(model, weights):
    """A private copy of `model` that holds `weights`, by first name, in place of its parameters."""
    return deepcopy(model, {id(p): weights[name] for name, p in model.named_parameters()})


def _rebind(clone, old, new):
    names = {id(tensor): name for name, tensor in old.items()}
    for module in clone.modules():
        for key, tensor in module._parameters.items():
            if tensor is not None:
                module._parameters[key] = new[names[id(tensor)]]


def _score(model, loss_fn, batch):
    if isinstance(loss_fn, maml.Objective):
        result = loss_fn.fn(model, batch)
        return result if isinstance(result, tuple) else (result, None)
    x, y = batch
    output = model(*x) if isinstance(x, tuple) else model(**x) if isinstance(x, dict) else model(x)
    return loss_fn(output, y), output


def per_task(batches):
    """A list with one batch per task, from that or from tensors with a leading task axis."""
    if isinstance(batches, list):
        return batches
    if isinstance(batches, dict):
        return [dict(zip(batches, row, strict=True)) for row in per_task(tuple(batches.values()))]
    return list(zip(*map(per_task, batches), strict=True)) if isinstance(batches, tuple) else list(batches)


def reference(model, loss_fn, support, query, *, steps=1, lr=0.4, first_order=False, query_loss_fn=None):
    """The tasks' query losses, with their graph, and a list of their outputs."""
    losses, outputs = [], []
    for task_support, task_query in zip(per_task(support), per_task(query), strict=True):
        weights = {name: p.clone() for name, p in model.named_parameters()}
        clone = clone_with(model, weights)
        for _ in range(steps):
            names = [name for name, w in weights.items() if w.requires_grad]
            gradients = torch.autograd.grad(
                _score(clone, loss_fn, task_support)[0],
                [weights[name] for name in names],
                create_graph=not first_order,
                retain_graph=True,
                materialize_grads=True,
            )
            updated = weights | {
                name: weights[name] - (lr[name] if isinstance(lr, dict) else lr) * gradient
                for name, gradient in zip(names, gradients, strict=True)
            }
            _rebind(clone, weights, updated)
            weights = updated
        loss, output = _score(clone, query_loss_fn or loss_fn, task_query)
        losses.append(loss)
        outputs.append(output)
    return torch.stack(losses), outputs


def trainable(model):
    return [p for p in model.parameters() if p.requires_grad]


def batching(policy):
    """What the report says about how tasks were run."""
    return [note.remark for note in policy.report().notes if note.subject.startswith("tasks of")]


def assert_batched(policy):
    remarks = batching(policy)
    assert remarks
    assert all(remark.endswith("per kernel call") for remark in remarks), remarks


def check_meta_backward(model, loss_fn, support, query, *, leaves=(), batched=True, limit=None, **settings):
    """Compare losses, outputs and every gradient with the reference. Gives the result and the policy."""
    leaves = [*trainable(model), *leaves]
    losses, outputs = reference(model, loss_fn, support, query, **settings)
    expected = torch.autograd.grad(losses.mean(), leaves, retain_graph=True, materialize_grads=True)
    expected = [gradient.to_dense() for gradient in expected]
    assert any(gradient.abs().max() > 1e-4 for gradient in expected)
    for leaf in leaves:
        leaf.grad = None
    with maml.Policy() as policy:
        result = maml.meta_backward(model, loss_fn, support, query, tasks_per_batch=limit, **settings)
    if batched:
        assert_batched(policy)
    torch.testing.assert_close(result.losses, losses, **TOLERANCE)
    torch.testing.assert_close(result.loss, losses.mean(), **TOLERANCE)
    if outputs[0] is not None:
        torch.testing.assert_close(per_task(result.outputs), outputs, **TOLERANCE)
    torch.testing.assert_close([leaf.grad.to_dense() for leaf in leaves], expected, **TOLERANCE)
    return result, policy


def check_finite_differences(value, leaves, step=1e-4):
    """Compare `.grad` along a random direction with a fourth-order difference of `value()`."""
    directions = [torch.randn_like(leaf) for leaf in leaves]
    length = sum(direction.square().sum() for direction in directions).sqrt()
    starts = [leaf.detach().clone() for leaf in leaves]

    def move(distance):
        for leaf, start, direction in zip(leaves, starts, directions, strict=True):
            leaf.data.copy_(start + distance * direction / length)

    def at(distance):
        move(distance)
        return value().item()

    slope = (8 * (at(step) - at(-step)) - (at(2 * step) - at(-2 * step))) / (12 * step)
    move(0)
    claimed = sum((leaf.grad * d).sum() for leaf, d in zip(leaves, directions, strict=True)) / length
    assert abs(slope) > 1e-5
    assert abs(claimed.item() - slope) < 1e-9 * max(1, abs(slope))


def regression_tasks(shape, tasks=3, outputs=2):
    """Support and query sets of 4 and 3 examples of this shape."""
    return [(torch.randn(tasks, n, *shape), torch.randn(tasks, n, outputs)) for n in (4, 3)]


def mse(output, targets):
    return F.mse_loss(output, targets)


class Wired(torch.nn.Module):
    """A model from named parts and a function `wiring(self, *inputs)`."""

    def __init__(self, wiring, **parts):
        super().__init__()
        self.wiring = wiring
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *args, **kwargs):
        return self.wiring(self, *args, **kwargs)


def snapshot(model):
    """Equal before and after a call that leaves the model and PyTorch's flags as they were."""
    tensors = [*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)]
    return (
        [(name, id(t), t.tolist(), t.stride(), t.requires_grad) for name, t in tensors],
        [{key: id(value) for key, value in vars(module).items()} for module in model.modules()],
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.backends.mkldnn.enabled,
        torch.backends.cudnn.enabled,
        torch._C._len_torch_function_stack(),
        torch._C._are_functorch_transforms_active(),
    )
