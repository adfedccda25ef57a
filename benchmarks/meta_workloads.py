"""One second-order meta-gradient of a Conv-4, by each library as its documentation shows."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call

import maml
from benchmarks.workload import OURS, PLAIN, Setting, Step, Workload, gradients_of, noise, seeded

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
        tasks = 2 if setting.small else self.tasks
        labels = torch.arange(self.ways, device=setting.device).repeat(
            tasks, 1 if setting.small else per_class
        )
        return noise(setting, *labels.shape, self.channels, self.size, self.size), labels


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


METHODS = {
    OURS: ours,
    PLAIN: plain,
    "higher": with_higher,
    "TorchOpt": with_torchopt,
    "stock vmap": with_vmap,
}
PROBLEMS = {
    "omniglot-5": FewShot(1, 28, 64, pool=False, ways=5, queries=1, tasks=32, steps=1, lr=0.4),
}
WORKLOADS = [
    Workload(name, {label: partial(_build, problem, method) for label, method in METHODS.items()})
    for name, problem in PROBLEMS.items()
]
