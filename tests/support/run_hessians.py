"""Dense float64 Hessians of a stored run's losses, written out in stock PyTorch."""

import torch
import torch.nn.functional as F
from torch.func import functional_call
from torch.nn.utils import parameters_to_vector

from tests.support.jobs import stored_job
from tests.support.small_runs import stream


def _as_function(model):
    """`call(flat, *inputs)`, the flat weights, and the parameter that each entry belongs to."""
    named = dict(model.double().named_parameters())
    sizes = [p.numel() for p in named.values()]

    def call(flat, *inputs):
        parts = zip(named.items(), flat.split(sizes), strict=True)
        return functional_call(model, {name: part.view(p.shape) for (name, p), part in parts}, inputs)

    flat = parameters_to_vector(p.detach().contiguous() for p in named.values())
    return call, flat, [name for name, p in named.items() for _ in range(p.numel())]


def task_hessians(run, count, *, steps=0, examples="support", split="train", seed=0):
    """Each task's Hessian, and the names of its rows."""
    job = stored_job(run, trust=True)
    call, start, names = _as_function(job.model)

    def loss_on(batch):
        x, y = batch[0][0].double(), batch[1][0]
        if job.tasks.classification:
            return lambda flat: F.cross_entropy(call(flat, x), y)
        return lambda flat: F.mse_loss(call(flat, x), y.double())

    hessians = []
    for index in range(count):
        episodes = getattr(job.tasks, split).sample(1, stream(seed, "landscape", index))
        flat = start
        for _ in range(steps):
            flat = flat - job.algorithm.inner_lr * torch.func.grad(loss_on(episodes.support))(flat)
        hessians.append(torch.autograd.functional.hessian(loss_on(getattr(episodes, examples)), flat))
    return hessians, names


def wgan_gp_hessian(run, count):
    job, random = stored_job(run, trust=True), stream(0, "landscape")
    real, labels = job.data.train.sample(count, random)
    with torch.no_grad():
        fake = job.pair.generate(job.pair.draw_latents(count, random), labels).double()
    share = torch.rand(count, *[1] * (real.ndim - 1), generator=stream(0, "landscape penalty")).double()
    real, conditions = real.double(), job.pair.conditions(labels)
    call, start, _ = _as_function(job.pair.critic)

    def loss(flat):
        points = (share * real + (1 - share) * fake).requires_grad_()
        (slope,) = torch.autograd.grad(call(flat, points, *conditions).sum(), points, create_graph=True)
        penalty = (slope.flatten(1).norm(dim=1) - 1).square().mean()
        distance = call(flat, real, *conditions).mean() - call(flat, fake, *conditions).mean()
        return job.algorithm.penalty_weight * penalty - distance

    return torch.autograd.functional.hessian(loss, start)


def by_magnitude(hessian, count):
    return sorted(torch.linalg.eigvalsh(hessian).tolist(), key=abs, reverse=True)[:count]


def highest(hessian):
    return torch.linalg.eigvalsh(hessian)[-1].item()
