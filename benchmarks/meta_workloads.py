"""One second-order meta-gradient of a Conv-4, by each library as its documentation shows."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call

import maml
from benchmarks import jax_peer
from benchmarks.workload import (
    JAX,
    JAX_PATCHES,
    PLAIN,
    Contender,
    Setting,
    Step,
    Unavailable,
    Workload,
    convolution_flops,
    gradients_of,
    noise,
    seeded,
)

Batch = tuple[Tensor, Tensor]
GRAPHED = f"{PLAIN}, CUDA graph"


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

    def network(self, norm: type[nn.BatchNorm2d] = nn.BatchNorm2d) -> nn.Module:
        layers: list[nn.Module] = []
        channels, size = self.channels, self.size
        for _ in range(4):
            layers += [
                nn.Conv2d(channels, self.filters, 3, stride=1 if self.pool else 2, padding=1),
                norm(self.filters, track_running_stats=False),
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


class WrittenNorm(nn.BatchNorm2d):
    """Batch norm from its formula, as stock batch norm's second derivative is wrong under `vmap`."""

    def forward(self, x: Tensor) -> Tensor:
        centred = x - x.mean((0, 2, 3), keepdim=True)
        variance = centred.square().mean((0, 2, 3), keepdim=True)
        return (
            centred * (torch.rsqrt(variance + self.eps) * self.weight[:, None, None])
            + self.bias[:, None, None]
        )


def _build(
    method: Callable[..., None],
    problem: FewShot,
    setting: Setting,
    norm: type[nn.BatchNorm2d] = nn.BatchNorm2d,
) -> Step:
    model = seeded(partial(problem.network, norm), setting)
    support, query = problem.batch(1, setting), problem.batch(problem.queries, setting)
    return gradients_of(model, partial(method, model, support, query, problem.steps, problem.lr))


def _in_cuda_graph(problem: FewShot, setting: Setting) -> Step:
    if setting.device.type != "cuda":
        raise Unavailable("a CUDA graph needs a GPU")
    step = _build(plain, problem, setting)
    with torch.cuda.device(setting.device):
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            step()  # cuDNN and cuBLAS cannot set themselves up during a capture.
        with torch.cuda.graph(graph, stream=stream):
            gradients = step()

    # The graph holds only the addresses of the model and the data, so `step` must keep them alive.
    def replay(_: Step) -> list[Tensor]:
        graph.replay()
        return gradients

    return partial(replay, step)


def _with_jax(convolve: jax_peer.Convolution, problem: FewShot, setting: Setting) -> Step:
    loss = jax_peer.conv4_meta_loss(convolve, problem.pool, problem.steps, problem.lr)
    model = seeded(problem.network, setting)
    (xs, ys), (xq, yq) = problem.batch(1, setting), problem.batch(problem.queries, setting)
    return jax_peer.gradient_by_jax(loss, model, xs.movedim(2, -1), ys, xq.movedim(2, -1), yq)


PEERS: dict[str, Callable[[FewShot, Setting], Step]] = {
    PLAIN: partial(_build, plain),
    GRAPHED: _in_cuda_graph,
    "higher": partial(_build, with_higher),
    "TorchOpt": partial(_build, with_torchopt),
    "stock vmap": partial(_build, with_vmap),
    "vmap, written norm": partial(_build, with_vmap, norm=WrittenNorm),
    JAX: partial(_with_jax, jax_peer.lax_conv),
    JAX_PATCHES: partial(_with_jax, jax_peer.patches_times_matrix),
}
PROBLEMS = {
    "omniglot-5": FewShot(1, 28, 64, pool=False, ways=5, queries=1, tasks=32, steps=1, lr=0.4),
    "omniglot-20": FewShot(1, 28, 64, pool=False, ways=20, queries=1, tasks=16, steps=5, lr=0.1),
    "omniglot-pool": FewShot(1, 28, 64, pool=True, ways=5, queries=1, tasks=8, steps=5, lr=0.1),
    "mini-imagenet": FewShot(3, 84, 32, pool=True, ways=5, queries=15, tasks=4, steps=5, lr=0.01),
    "conv4-48": FewShot(3, 40, 48, pool=True, ways=10, queries=3, tasks=6, steps=3, lr=0.05),
}


def workload(name: str, problem: FewShot) -> Workload:
    peers: dict[str, Contender] = {label: partial(peer, problem) for label, peer in PEERS.items()}
    return Workload(name, partial(_build, ours, problem), peers, problem.flops, compiled=True)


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
