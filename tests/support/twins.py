"""Every fast path against its plain twin, on whole random networks.

The twin is stock PyTorch on a CPU in float64, one task at a time, on tensors with the usual strides.
"""

import random
import warnings
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F

import maml
from tests.support.meta_oracle import assert_batched, reference
from tests.support.networks import plain_copy, random_network
from tests.support.recipes import BATCH_NORM_MODES, PENALTY_KINDS, RECIPES
from tests.support.replays import replays

ROUTES = ("auto", "auto", "cudnn", "contiguous", "native")
RATE = 0.02


def any_loss(outputs, targets):
    """Labels may name a class that the support set lacks, so their loss is bounded."""
    if targets.is_floating_point():
        return F.mse_loss(outputs, targets)
    return -outputs.softmax(-1).gather(-1, targets[:, None]).mean()


# An Objective keeps the body of an ANIL model in every inner step.
PLAIN_LOSS = maml.Objective(lambda model, batch: (any_loss(out := model(batch[0]), batch[1]), out))


def flat(tensors):
    return torch.cat([tensor.detach().reshape(-1).cpu().double() for tensor in tensors])


def gradients(module):
    return [p.grad for p in module.parameters()]


def assert_like_twin(network, device, route, fast, twin=None):
    """Both take the model, the support and the query sets, and give lists of tensors. Returns the policy."""
    twin, built = twin or fast, network.build(device)
    with maml.Policy("stock"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*overrides the running statistics")
        expected = [flat(part) for part in twin(*plain_copy(built))]
    with maml.Policy(route) as policy, warnings.catch_warnings():
        warnings.filterwarnings("error", category=maml.PolicyWarning)
        warnings.filterwarnings("ignore", ".*(one task alone needs more|overrides the running statistics)")
        results = [flat(part) for part in fast(*built)]
    tolerance = 1e-8 if network.dtype == torch.float64 else 2e-3
    for result, right in zip(results, expected, strict=True):
        assert (result - right).norm() <= tolerance * (right.norm() + 1e-2)
    assert policy.report().rows
    return policy


def meta_gradient(device, network, route, steps, first_order, recompute):
    def fast(model, support, query):
        # A budget too small for anything: every inner step is run again on the way back.
        options = {
            "steps": steps,
            "lr": RATE,
            "first_order": first_order,
            "memory_budget": 1 if recompute else None,
        }
        result = maml.meta_backward(model, F.mse_loss, support, query, **options)
        return [result.losses], [result.outputs], gradients(model)

    def twin(model, support, query):
        losses, outputs = reference(
            model, F.mse_loss, support, query, steps=steps, lr=RATE, first_order=first_order
        )
        return [losses], outputs, torch.autograd.grad(losses.mean(), list(model.parameters()))

    policy = assert_like_twin(network, device, route, fast, twin)
    assert_batched(policy)
    recomputed = any(note.remark.startswith("recomputed") for note in policy.report().notes)
    assert recomputed == (recompute and not first_order)


def algorithm(device, network, route, name, batch_norm, budget):
    if batch_norm == "frozen":  # It needs running statistics.
        blocks = (replace(b, norm="batch") if b.norm == "plain_batch" else b for b in network.blocks)
        network = replace(network, blocks=tuple(blocks))

    def run(loss_fn, **limits):
        def both_passes(model, support, query):
            changes = {"inner_lr": RATE, "inner_steps": 2, "test_inner_steps": 2, "first_order_until": 0}
            learner = maml.MetaLearner(model, name, batch_norm=batch_norm, cg_steps=2, **changes)
            if learner.recipe.prototypes:
                support, query = ((x, y.argmax(-1)) for x, y in (support, query))
            trained = learner.backward(loss_fn, support, query, **limits)
            tested = learner.evaluate(loss_fn, support, query, batch_norm=batch_norm, **limits)
            return (
                [trained.losses],
                [torch.ones(1), *(gradient for gradient in gradients(learner) if gradient is not None)],
                [torch.ones(1), *learner.buffers()],
                # The logit of a class without examples would drown the others.
                [outputs.where(outputs > -1e20, 0) for outputs in tested.step_outputs],
            )

        return both_passes

    assert_batched(
        assert_like_twin(network, device, route, run(any_loss, memory_budget=budget), run(PLAIN_LOSS))
    )


def one_task(device, network, route):
    def adapted(model, support, query):
        fast = maml.adapt(model, F.mse_loss, (support[0][0], support[1][0]), steps=2, lr=RATE)
        output = fast(query[0][0])
        return [output], torch.autograd.grad(F.mse_loss(output, query[1][0]), list(model.parameters()))

    assert_like_twin(network, device, route, adapted)


def hessian_product(device, network, route):
    def product(model, support, query):
        vector = {name: p.detach().flip(0).cos() for name, p in model.named_parameters()}
        return [maml.hvp(model, F.mse_loss, (support[0][0], support[1][0]), vector).values()]

    assert_like_twin(network, device, route, product)


def penalty(device, network, route, kind):
    def gradient(model, support, query):
        real = support[0][0]
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The critic couples")
            # The points between equal samples are the same whatever is drawn.
            value = maml.gradient_penalty(model, real, real, kind=kind)
        return [value], torch.autograd.grad(value, list(model.parameters()), materialize_grads=True)

    assert_like_twin(network, device, route, gradient)


def compiled(device, network, route, work):
    """The third call with a signature is a replay, on other data and other weights than were recorded."""

    def calls(wrap):
        def run(model, support, query):
            @wrap
            def step(support, query):
                if work == "meta_backward":
                    options = {"steps": 2, "lr": RATE, "update_buffers": True}
                    return maml.meta_backward(model, F.mse_loss, support, query, **options).outputs
                parameters = list(model.parameters())
                loss = F.mse_loss(model(support[0][0]), support[1][0])
                slopes = torch.autograd.grad(loss, parameters, create_graph=True)
                (loss + sum(slope.square().sum() for slope in slopes)).backward()
                return loss

            for _ in range(4):
                model.zero_grad()
                for tensor in (*model.parameters(), support[1], query[1]):
                    tensor.data.mul_(0.9)
                result = step(support, query)
            return [result], gradients(model), [torch.ones(1), *model.buffers()]

        return run

    fast = calls(partial(maml.compile, backend="graph"))
    policy = assert_like_twin(network, device, route, fast, calls(lambda step: step))
    assert replays(policy)
    return policy


# Each check, with what it draws besides the network and the route, and its examples in the quick run.
CHECKS = {
    meta_gradient: (((1, 2), (False, True), (False, True)), 40),
    algorithm: ((list(RECIPES), BATCH_NORM_MODES, (None, None, 1, 2e5)), 20),
    one_task: ((), 15),
    hessian_product: ((), 30),
    compiled: ((("meta_backward", "plain"),), 12),
    penalty: (([kind for kind in PENALTY_KINDS if kind != "dragan"],), 30),
}


def run_check(check, device, seed):
    rng = random.Random(f"{check.__name__} {seed}")
    network, choices = random_network(rng), [rng.choice(among) for among in (ROUTES, *CHECKS[check][0])]
    print(network, choices)  # Shown if it fails.
    return check(device, network, *choices)
