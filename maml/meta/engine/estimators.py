"""Meta-gradients that differentiate no inner step. `maml.meta.engine.unroll` has the one that does.

The implicit estimator's Hessian includes any inner weight decay. Its solve stops at negative curvature, and
gives the query gradient if it has taken no step.
"""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from maml.curvature.solver import conjugate_gradients
from maml.functional.profiling import phase
from maml.functional.weights import Tensors
from maml.meta.engine.gradient_sum import GradientSum
from maml.meta.engine.memory import BatchPlan
from maml.meta.engine.problem import Problem
from maml.meta.engine.result import Outcome
from maml.meta.engine.runners import TaskRunner
from maml.meta.engine.unroll import backward_from_losses
from maml.policy.policy import note
from maml.torch_private import untraced


def reptile(problem: Problem, runner: TaskRunner, plan: BatchPlan, total: GradientSum) -> Outcome:
    """Reptile's gradient: the initial weights minus the adapted ones (Nichol et al. 2018).

    Reptile learns from how one batch's steps change another's gradient. So half of the steps descend the
    support set, and the rest the query set, which is scored in between.
    """
    outcome, start, steps = Outcome(), problem.start(runner), problem.loop.steps
    state, half = start.as_leaves(), (steps + 1) // 2
    for _ in range(half):
        state = problem.step(runner, state, outcome)
    problem.score(runner.fork(), state, outcome)
    on_queries, later = replace(problem, support=problem.query, loss_fn=problem.query_loss_fn), Outcome()
    later.buffers = outcome.buffers
    for _ in range(half, steps):
        state = on_queries.step(runner, state, later)
    if problem.passes.per_step_buffers:  # Evaluation needs running statistics for the last step too.
        on_queries.score(runner, state, later)
    outcome.buffers = later.buffers
    with torch.no_grad():
        moves = {name: (w - state.weights[name]) / problem.support.count for name, w in start.weights.items()}
    total.add(start.weights, moves, {})
    return outcome


def implicit(
    problem: Problem,
    runner: TaskRunner,
    plan: BatchPlan,
    total: GradientSum,
    *,
    iterations: int,
    damping: float,
) -> Outcome:
    """iMAML's gradient at a minimum of the support loss plus λ/2 |φ - θ|² (Rajeswaran et al. 2019).

    With g the query gradient and H the support Hessian there, that is v = (I + H/λ)⁻¹ g. Whatever else the
    support loss depends on gets -1/λ times its mixed derivative along v. Weight decay is part of H.
    """
    outcome, start, loop = Outcome(), problem.start(runner), problem.loop
    state = start.as_leaves()
    for _ in range(loop.steps):
        state = problem.step(runner, state, outcome)
    state, support_runner = state.as_leaves(), runner.fork()
    weights, losses = state.weights, problem.of_order(1).score(runner, state, outcome)
    query_gradient = backward_from_losses(problem, losses, total, weights)
    if not query_gradient:
        return outcome
    query_gradient = {name: query_gradient.get(name, torch.zeros_like(w)) for name, w in weights.items()}

    with phase("implicit gradient"):
        forward = partial(problem.on_support, support_runner, weights, problem.loss_fn, state.taken)
        loss = problem.of_order(2).loop.support_pass(forward)[0].sum()
        slopes = torch.autograd.grad(loss, list(weights.values()), create_graph=True, allow_unused=True)
        varying = {
            name: g for name, g in zip(weights, slopes, strict=True) if g is not None and g.requires_grad
        }

        def multiply(vector: Tensors) -> Tensors:
            along = [vector[name] for name in varying]
            results = _gradients(list(varying.values()), list(weights.values()), along)
            products = dict(zip(weights, results, strict=True))
            if decay := loop.built_in and float(loop.built_in.weight_decay):
                products = {name: p.add(vector[name], alpha=decay) for name, p in products.items()}
            return {name: p / (loop.proximal + damping) for name, p in products.items()}

        axes = state.task_axes
        solved = conjugate_gradients(
            multiply, query_gradient, iterations=iterations, damping=1.0, per_task=axes > 0
        )
        # A solve that met negative curvature at once has no iterate: take the first-order gradient.
        stuck = solved.iterations == 0
        solution = {
            name: torch.where(stuck.reshape(stuck.shape + (1,) * (v.ndim - axes)), query_gradient[name], v)
            for name, v in solved.solution.items()
        }
        with untraced():
            if stuck.is_cpu and solved.negative_curvature.any():
                note("implicit gradient", "a solve stopped at negative curvature")
        if total.reaches_beyond(varying, weights):
            total.add(
                varying, {name: solution[name] / -(loop.proximal + damping) for name in varying}, weights
            )
    total.add(start.weights, solution, {})
    return outcome


def _gradients(outputs: list[Tensor], inputs: list[Tensor], along: list[Tensor]) -> tuple[Tensor, ...]:
    if not outputs:
        return tuple(map(torch.zeros_like, inputs))
    return torch.autograd.grad(outputs, inputs, along, retain_graph=True, materialize_grads=True)
