"""One second-order meta-gradient of a Conv-4, by each library as its documentation shows."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call

import maml
from benchmarks.workload import PLAIN, Setting, Step, Workload, convolution_flops, gradients_of, noise, seeded

Batch = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class FewShot:
    channels: int
    size: int
    filters: int
    pool: bool
    ways: int
    queries: int
    tasks: int
    steps: int
    lr: float

    def network(self) -> nn.Module:
        layers: list[nn.Module] = []
        channels, size = self.channels, self.size
        for _ in range(4):
            layers += [
                nn.Conv2d(channels, self.filters, 3, stride=1 if self.pool else 2, padding=1),
                nn.BatchNorm2d(self.filters, track_running_stats=False),
                nn.ReLU(),
                *([nn.MaxPool2d(2)] if self.pool else []),
            ]
            channels, size = self.filters, size // 2 if self.pool else (size + 1) // 2
        return nn.Sequential(*layers, nn.Flatten(), nn.Linear(channels * size * size, self.ways))

    def batch(self, per_class: int, setting: Setting) -> Batch:
        # Enough tasks for the check to take the paths that are timed.
        tasks = min(self.tasks, 8 if self.size < 32 else 2) if setting.small else self.tasks
        labels = torch.arange(self.ways, device=setting.device).repeat(
            tasks, 1 if setting.small else per_class
        )
        return noise(setting, *labels.shape, self.channels, self.size, self.size), labels

    def flops(self) -> float:
        images = (self.ways, self.channels, self.size, self.size)
        support, query = (convolution_flops(self.network, images, *passes) for passes in ((4, 9), (2, 3)))
        return self.tasks * (self.steps * support + self.queries * query)


def ours(model: nn.Module, support: Batch, query: Batch, steps: int, lr: float) -> None:
    maml.meta_backward(model, F.cross_entropy, support, query, steps=steps, lr=lr)


def plain(model: nn.Module, support: Batch, query: Batch, steps: int, lr: float) -> None:
    for xs, ys, xq, yq in zip(*support, *query, strict=True):
        weights = dict(model.named_parameters())
        for _ in range(steps):
            loss = F.cross_entropy(functional_call(model, weights, xs), ys)
            gradients = torch.autograd.grad(loss, list(weights.values()), create_graph=True)
            weights = {
                name: w.add(g, alpha=-lr) for (name, w), g in zip(weights.items(), gradients, strict=True)
            }
        (F.cross_entropy(functional_call(model, weights, xq), yq) / len(query[0])).backward()


def with_higher(model: nn.Module, support: Batch, query: Batch, steps: int, lr: float) -> None:
    import higher

    inner = torch.optim.SGD(model.parameters(), lr=lr)
    for xs, ys, xq, yq in zip(*support, *query, strict=True):
        with higher.innerloop_ctx(model, inner, copy_initial_weights=False) as (fast, optimizer):
            for _ in range(steps):
                optimizer.step(F.cross_entropy(fast(xs), ys))
            (F.cross_entropy(fast(xq), yq) / len(query[0])).backward()


def with_torchopt(model: nn.Module, support: Batch, query: Batch, steps: int, lr: float) -> None:
    import torchopt

    optimizer = torchopt.MetaSGD(model, lr=lr)
    states = [(owner, torchopt.extract_state_dict(owner, by="reference")) for owner in (model, optimizer)]
    for xs, ys, xq, yq in zip(*support, *query, strict=True):
        for _ in range(steps):
            optimizer.step(F.cross_entropy(model(xs), ys))
        (F.cross_entropy(model(xq), yq) / len(query[0])).backward()
        for owner, state in states:
            torchopt.recover_state_dict(owner, state)


def with_vmap(model: nn.Module, support: Batch, query: Batch, steps: int, lr: float) -> None:
    def loss_at(weights: dict[str, Tensor], x: Tensor, y: Tensor) -> Tensor:
        return F.cross_entropy(functional_call(model, weights, x), y)

    def query_loss(xs: Tensor, ys: Tensor, xq: Tensor, yq: Tensor) -> Tensor:
        weights = dict(model.named_parameters())
        for _ in range(steps):
            gradients = torch.func.grad(loss_at)(weights, xs, ys)
            weights = {name: w.add(gradients[name], alpha=-lr) for name, w in weights.items()}
        return loss_at(weights, xq, yq)

    torch.func.vmap(query_loss)(*support, *query).mean().backward()


def _build(problem: FewShot, method: Callable[..., None], setting: Setting) -> Step:
    model = seeded(problem.network, setting)
    support, query = problem.batch(1, setting), problem.batch(problem.queries, setting)
    return gradients_of(model, partial(method, model, support, query, problem.steps, problem.lr))


PEERS = {
    PLAIN: plain,
    "higher": with_higher,
    "TorchOpt": with_torchopt,
    "stock vmap": with_vmap,
}
PROBLEMS = {
    "omniglot-5": FewShot(1, 28, 64, pool=False, ways=5, queries=1, tasks=32, steps=1, lr=0.4),
    "omniglot-20": FewShot(1, 28, 64, pool=False, ways=20, queries=1, tasks=16, steps=5, lr=0.1),
    "omniglot-pool": FewShot(1, 28, 64, pool=True, ways=5, queries=1, tasks=8, steps=5, lr=0.1),
    "mini-imagenet": FewShot(3, 84, 32, pool=True, ways=5, queries=15, tasks=4, steps=5, lr=0.01),
}


def workload(name: str, problem: FewShot) -> Workload:
    peers = {label: partial(_build, problem, method) for label, method in PEERS.items()}
    return Workload(name, partial(_build, problem, ours), peers, problem.flops, compiled=True)


def _training_run(steps: int, setting: Setting) -> Step:
    """A held-out loss by each example's weight, through minibatch steps of Adam with dropout."""
    model = seeded(
        lambda: nn.Sequential(nn.Linear(784, 256), nn.GELU(), nn.Dropout(0.1), nn.Linear(256, 10)), setting
    )
    images, labels = noise(setting, 2000, 784), torch.randint(10, (2000,)).to(setting.device)
    weights = torch.ones_like(images[:, 0], requires_grad=True)
    order = torch.randint(1000, (steps, 64)).to(setting.device)
    batches = maml.PerStep(lambda step: (images[order[step]], (labels[order[step]], weights[order[step]])))

    def weighted(logits: Tensor, targets: Batch) -> Tensor:
        return (F.cross_entropy(logits, targets[0], reduction="none") * targets[1]).mean()

    options = {"steps": steps, "lr": 1e-4, "optimizer": maml.InnerOptimizer("adam", eps=1e-4)}
    held_out = [(images[1000:], labels[1000:])]
    return gradients_of(
        model,
        lambda: maml.meta_backward(
            model, weighted, [batches], held_out, query_loss_fn=F.cross_entropy, **options
        ),
    )


WORKLOADS = [workload(name, problem) for name, problem in PROBLEMS.items()]
# For the growth of memory and time.
_BASE = PROBLEMS["mini-imagenet"]
SCALED = [
    workload("mini-imagenet-10x-tasks", replace(_BASE, tasks=10 * _BASE.tasks)),
    workload("mini-imagenet-10x-steps", replace(_BASE, steps=10 * _BASE.steps)),
]
LONG = [Workload(f"{steps}-steps", partial(_training_run, steps), {}) for steps in (200, 2000)]
