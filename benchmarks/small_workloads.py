"""Models so small that Python is their cost: the sinusoid network's meta-gradient, and those of PINNs."""

import math
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call

import maml
from benchmarks.jax_peer import gradient_by_jax, load_jax
from benchmarks.workload import JAX, PLAIN, Contender, Setting, Step, Workload, gradients_of, noise, seeded

Batch = tuple[Tensor, Tensor]
FUNC = "torch.func"
_TASKS, _POINTS, _LR = 25, 10, 0.01
_COLLOCATION_POINTS, _VISCOSITY = 256, 0.01 / math.pi
_PINN_TASKS, _PINN_POINTS, _PINN_STEPS = 16, 32, 3


def _network(widths: tuple[int, ...], activation: type[nn.Module]) -> nn.Module:
    layers = [layer for sizes in pairwise(widths) for layer in (nn.Linear(*sizes), activation())]
    return nn.Sequential(*layers[:-1])


def _sinusoids(setting: Setting, tasks: int = _TASKS) -> tuple[nn.Module, Batch, Batch]:
    model = seeded(partial(_network, (1, 40, 40, 1), nn.ReLU), setting)
    (amplitude, phase), inputs = noise(setting, 2, tasks, 1, 1), noise(setting, 2, tasks, _POINTS, 1)
    support, query = ((x, amplitude * (x + phase).sin()) for x in 2 * inputs)
    return model, support, query


def _meta_ours(tasks: int, steps: int, setting: Setting) -> Step:
    model, *sets = _sinusoids(setting, tasks)
    return gradients_of(model, lambda: maml.meta_backward(model, F.mse_loss, *sets, steps=steps, lr=_LR))


def _meta_adapt(steps: int, setting: Setting) -> Step:
    model, ((xs,), (ys,)), ((xq,), (yq,)) = _sinusoids(setting, 1)

    def backward() -> None:
        F.mse_loss(maml.adapt(model, F.mse_loss, (xs, ys), steps=steps, lr=_LR)(xq), yq).backward()

    return gradients_of(model, backward)


def _meta_plain(tasks: int, steps: int, setting: Setting) -> Step:
    return _task_by_task(lambda f, xy: F.mse_loss(f(xy[0]), xy[1]), steps, *_sinusoids(setting, tasks))


def _task_by_task(
    objective: Callable[..., Tensor], steps: int, model: nn.Module, support: Batch, query: Batch
) -> Step:
    tasks = len(query[0])

    def backward() -> None:
        for xs, ys, xq, yq in zip(*support, *query, strict=True):
            weights = dict(model.named_parameters())
            for _ in range(steps):
                loss = objective(partial(functional_call, model, weights), (xs, ys))
                slopes = torch.autograd.grad(loss, list(weights.values()), create_graph=True)
                weights = {name: w - _LR * g for (name, w), g in zip(weights.items(), slopes, strict=True)}
            (objective(partial(functional_call, model, weights), (xq, yq)) / tasks).backward()

    return gradients_of(model, backward)


def _meta_loss(transforms: Any, forward: Callable[..., Any], steps: int) -> Callable[..., Any]:
    """JAX and torch.func spell `grad` and `vmap` alike."""

    def loss(weights: list[Any], x: Any, y: Any) -> Any:
        return ((forward(weights, x) - y) ** 2).mean()

    def query_loss(weights: list[Any], xs: Any, ys: Any, xq: Any, yq: Any) -> Any:
        for _ in range(steps):
            slopes = transforms.grad(loss)(weights, xs, ys)
            weights = [w - _LR * g for w, g in zip(weights, slopes, strict=True)]
        return loss(weights, xq, yq)

    return lambda weights, *data: transforms.vmap(partial(query_loss, weights))(*data).mean()


def _meta_func(steps: int, setting: Setting) -> Step:
    model, support, query = _sinusoids(setting)
    return _by_func(_meta_loss(torch.func, partial(_forward, torch.relu), steps), model, *support, *query)


def _meta_jax(steps: int, setting: Setting) -> Step:
    jax, (model, support, query) = load_jax(), _sinusoids(setting)
    return gradient_by_jax(_meta_loss(jax, partial(_forward, jax.nn.relu), steps), model, *support, *query)


def _burgers(setting: Setting) -> tuple[nn.Module, Tensor]:
    model = seeded(partial(_network, (2, 32, 32, 32, 1), nn.Tanh), setting)
    return model, noise(setting, _COLLOCATION_POINTS, 2)


def _pinn_plain(setting: Setting) -> Step:
    """The residual of Burgers' equation at points (t, x), as PINN code is usually written."""
    model, points = _burgers(setting)

    def backward() -> None:
        at = points.detach().requires_grad_()
        u = model(at)[:, 0]
        u_t, u_x = torch.autograd.grad(u.sum(), at, create_graph=True)[0].unbind(1)
        u_xx = torch.autograd.grad(u_x.sum(), at, create_graph=True)[0][:, 1]
        (u_t + u * u_x - _VISCOSITY * u_xx).square().mean().backward()

    return gradients_of(model, backward)


def _pinn_loss(transforms: Any, forward: Callable[..., Any]) -> Callable[..., Any]:
    def loss(weights: list[Any], points: Any) -> Any:
        slopes = transforms.grad(lambda at: forward(weights, at).sum())
        (u_t, u_x), u_xx = slopes(points).T, transforms.grad(lambda at: slopes(at)[:, 1].sum())(points)[:, 1]
        return ((u_t + forward(weights, points)[:, 0] * u_x - _VISCOSITY * u_xx) ** 2).mean()

    return loss


def _pinn_func(setting: Setting) -> Step:
    return _by_func(_pinn_loss(torch.func, partial(_forward, torch.tanh)), *_burgers(setting))


def _pinn_jax(setting: Setting) -> Step:
    return gradient_by_jax(
        _pinn_loss(jax := load_jax(), partial(_forward, jax.numpy.tanh)), *_burgers(setting)
    )


def _poisson(setting: Setting) -> tuple[nn.Module, Batch, Batch]:
    """Tasks u'' = f, each with points and the values of its own f there."""
    model = seeded(partial(_network, (1, 32, 32, 1), nn.Tanh), setting)
    amplitude, phase = noise(setting, 2, _PINN_TASKS, 1, 1)
    points = noise(setting, 2, _PINN_TASKS, _PINN_POINTS, 1).tanh()
    support, query = ((x, amplitude * (math.pi * x + phase).sin()) for x in points)
    return model, support, query


def _poisson_loss(model: Callable[[Tensor], Tensor], batch: Batch) -> Tensor:
    """The equation's residual, and u = 0 at -1 and 1."""
    x = batch[0].detach().requires_grad_()
    (u_x,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    (u_xx,) = torch.autograd.grad(u_x.sum(), x, create_graph=True)
    ends = torch.linspace(-1, 1, 2, dtype=x.dtype, device=x.device).unsqueeze(1)
    return F.mse_loss(u_xx, batch[1]) + model(ends).square().mean()


def _pinn_tasks_ours(setting: Setting) -> Step:
    (model, *sets), loss = _poisson(setting), maml.Objective(_poisson_loss)
    return gradients_of(model, lambda: maml.meta_backward(model, loss, *sets, steps=_PINN_STEPS, lr=_LR))


def _pinn_tasks_plain(setting: Setting) -> Step:
    return _task_by_task(_poisson_loss, _PINN_STEPS, *_poisson(setting))


def _forward(activation: Callable[[Any], Any], weights: list[Any], x: Any) -> Any:
    for layer in range(0, len(weights), 2):
        x = (activation(x) if layer else x) @ weights[layer].T + weights[layer + 1]
    return x


def _by_func(loss: Callable[..., Tensor], model: nn.Module, *data: Tensor) -> Step:
    return partial(torch.func.grad(loss), [weight.detach() for weight in model.parameters()], *data)


def _workload(name: str, ours: Contender, peers: dict[str, Contender], compiled: bool = True) -> Workload:
    return Workload(name, ours, peers, compiled=compiled, small=True)


def _sinusoid(steps: int) -> Workload:
    peers = {PLAIN: partial(_meta_plain, _TASKS), FUNC: _meta_func, JAX: _meta_jax}
    built: dict[str, Contender] = {name: partial(peer, steps) for name, peer in peers.items()}
    return _workload(f"sinusoid-{steps}", partial(_meta_ours, _TASKS, steps), built)


WORKLOADS = [
    _sinusoid(1),
    _sinusoid(5),
    _workload("pinn", _pinn_plain, {PLAIN: _pinn_plain, FUNC: _pinn_func, JAX: _pinn_jax}),
    _workload("pinn-tasks", _pinn_tasks_ours, {PLAIN: _pinn_tasks_plain}),
    _workload("one-task", partial(_meta_ours, 1, 5), {PLAIN: partial(_meta_plain, 1, 5)}, compiled=False),
    _workload("one-task-adapt", partial(_meta_adapt, 5), {PLAIN: partial(_meta_plain, 1, 5)}, compiled=False),
]
