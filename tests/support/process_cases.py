"""Small float64 jobs, and what each of a pair of processes does with them."""

import copy
import os
import sys
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim

from maml import MetaLearner, Policy, UserError
from maml.data import Episodes, SampleSet, TaskSet
from maml.functional.profiling import naming_phases
from maml.gan.pair import Pair
from maml.randomness import seeded
from maml.training.buffers import SavedBuffers
from maml.training.distributed.processes import joined
from maml.training.job import StepCompiler
from maml.training.jobs.gan import GanAlgorithm, GanJob
from maml.training.jobs.meta import MetaJob
from maml.training.updates import Checks, NonFinite, Rates, Updater
from tests.support.process_pair import PATIENCE
from tests.support.replays import replays

CPU = torch.device("cpu")
SHAPE = (1, 4, 4)
WGAN_GP = GanAlgorithm("wgan_gp", "wasserstein", "two_sided", 10.0, 1, 2, 0.5)


class Patterns:
    """Tasks of three classes. With `poison`, the last task's queries hold that value."""

    poison = None

    def sample(self, tasks, generator):
        patterns, *noises = torch.rand(3, tasks, 3, *SHAPE, generator=generator, dtype=torch.float64)
        support, query = ((patterns + noise, torch.arange(3).expand(tasks, 3)) for noise in noises)
        if self.poison is not None:
            query[0][-1] = self.poison
        return Episodes(support, query)


class Noise:
    """With `poison`, the last sample holds that value."""

    size = poison = None

    def sample(self, count, generator):
        samples = torch.randn(count, 1, 8, 8, generator=generator, dtype=torch.float64)
        if self.poison is not None:
            samples[-1] = self.poison
        return samples, torch.randint(2, (count,), generator=generator)


class Generator(nn.Module):
    def __init__(self, batch_norm):
        super().__init__()
        norm = nn.BatchNorm1d(5) if batch_norm else nn.Identity()
        self.body = nn.Sequential(nn.Linear(3, 5), norm, nn.Tanh(), nn.Linear(5, 64))

    def forward(self, latents, labels):
        return self.body(latents.double() + labels[:, None]).view(-1, 1, 8, 8)


class Critic(nn.Module):
    def __init__(self):
        super().__init__()
        convolution = nn.utils.parametrizations.spectral_norm(nn.Conv2d(1, 3, 3, 2))
        self.body = nn.Sequential(convolution, nn.Tanh(), nn.Flatten(), nn.Linear(27, 2))

    def forward(self, samples, labels):
        return self.body(samples).gather(1, labels[:, None])


def updater(network):
    # Not Adam, which would blow up the rounding in a gradient that should be zero.
    return Updater(optim.SGD(network.parameters(), momentum=0.9, weight_decay=0.01), Rates(0.02), 1.0)


def meta_job(processes, algorithm="maml", tasks=3, **changes):
    with seeded(CPU, processes.rank, "model"):  # As if initialised from an unseeded source.
        layers = nn.Conv2d(1, 3, 3), nn.BatchNorm2d(3), nn.Tanh(), nn.Flatten(), nn.Linear(12, 3)
        model = nn.Sequential(*layers).double()
    learner = MetaLearner(model, algorithm, inner_lr=0.1, inner_steps=2, test_inner_steps=1)
    job = MetaJob(
        learner=learner,
        updater=updater(learner),
        tasks=TaskSet("patterns", Patterns(), Patterns(), Patterns(), SHAPE, 3, True, True),
        policy=Policy("cudnn"),
        device=CPU,
        seed=0,
        tasks_per_step=tasks,
        validation_tasks=1,
        test_tasks=35,
        processes=processes,
    )
    return replace(job, **changes)


def gan_job(processes, algorithm=WGAN_GP, batch=5, batch_norm=False):
    with seeded(CPU, processes.rank, "model"):
        generator, critic = Generator(batch_norm).double(), Critic().double()
    return GanJob(
        pair=Pair(generator, critic, (3,), (1, 8, 8), ("a", "b")),
        generator_updater=updater(generator),
        critic_updater=updater(critic),
        data=SampleSet("noise", Noise(), Noise(), Noise(), (1, 8, 8), ("a", "b"), True),
        algorithm=algorithm,
        policy=Policy("cudnn"),
        device=CPU,
        seed=0,
        batch_size=batch,
        validation_samples=8,
        test_samples=260,
        processes=processes,
    )


def numbers(tree):
    """A copy that `assert_close` can compare."""
    if isinstance(tree, dict):
        return {key: numbers(value) for key, value in tree.items() if key != "data"}
    return list(tree.encode()) if isinstance(tree, str) else copy.deepcopy(tree)


def training(job):
    return job.tasks.train if isinstance(job, MetaJob) else job.data.train


def train(processes, make, *args):
    job = make(processes, *args)
    metrics = [job.step(step) for step in (1, 2)]
    return numbers({"metrics": metrics, "state": job.state_dict()})


def train_compiled(processes, make, enabled):
    """With the number of replays."""
    job = replace(make(processes), compiler=StepCompiler(enabled))
    metrics = [job.step(step) for step in range(1, 6)]
    return numbers({"metrics": metrics, "state": job.state_dict()}), replays(job.policy)


def evaluate(processes, make):
    """The evaluations, and the number of rows that the network saw for them."""
    job, rows = make(processes), []
    job.step(1)
    if isinstance(job, MetaJob):
        adapt = job._adapt
        job._adapt = lambda episodes, *mode: rows.append(len(episodes)) or adapt(episodes, *mode)
    else:
        job.averaged.generator.register_forward_pre_hook(lambda _, args: rows.append(len(args[0])))
    test, tested = job.test(), sum(rows)
    return [test, job.validate()], tested


def resume(processes, make, *args):
    """The state after two steps: unbroken, and by way of the first process's state after one."""
    unbroken, resumed = make(processes, *args), make(processes, *args)
    unbroken.step(1)
    resumed.load_state_dict(processes.from_first(lambda: copy.deepcopy(unbroken.state_dict())))
    for job in (unbroken, resumed):
        job.step(2)
    return numbers(unbroken.state_dict()), numbers(resumed.state_dict())


def refuse(processes, make, *args):
    """What the second step says of a NaN in the last row, and the states before it, after it and later."""
    job = make(processes, *args)
    job.step(1)
    before = numbers(job.state_dict())
    training(job).poison = float("nan")
    with pytest.raises(NonFinite) as refusal:
        job.step(2)
    after = numbers(job.state_dict())
    training(job).poison = None
    job.step(3)
    return str(refusal.value), before, after, numbers(job.state_dict())


def count_messages(processes, make):
    """A step's all-reduces, as calls and as phases of a profile."""
    job = make(processes)
    spy = mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce)
    with spy as calls, naming_phases(), mock.patch("maml.functional.profiling.record_function") as phases:
        job.step(1)
    return calls.call_count, phases.call_args_list.count(mock.call("all-reduce"))


def update_awkward(processes):
    """One update with shares of 2 and 1, of parameters and buffers of every awkward kind."""
    rank, network = processes.rank, nn.Module()
    kinds = {"narrow": torch.bfloat16, "wide": torch.float64, "complex": torch.complex64}
    kinds |= dict.fromkeys(("one_rank", "no_rank", "sparse"), torch.float32)
    for name, dtype in kinds.items():
        network.register_parameter(name, nn.Parameter(torch.ones(2, dtype=dtype)))
    network.register_buffer("mask", torch.tensor([0.1, -torch.inf]))
    network.register_buffer("lowest", torch.tensor(torch.inf))
    network.register_buffer("count", torch.tensor(0))
    network.register_buffer("flags", torch.tensor([False, False]))
    network.register_buffer("late", None)
    network.register_buffer("drawn", torch.tensor(7.0 + rank), persistent=False)
    processes.copy_first(network)

    buffers = SavedBuffers(network)
    network.lowest.fill_(3 + 3 * rank)
    network.count.fill_(2**60 + 1 + rank)
    network.flags[rank] = True
    network.late = torch.tensor(3.0 * rank)
    network.register_buffer("scratch", torch.ones(2 - rank), persistent=False)
    network.narrow.grad = torch.full((2,), 3.0 * rank, dtype=torch.bfloat16)
    network.wide.grad = torch.full((2,), 1e-12, dtype=torch.float64)
    network.complex.grad = torch.full((2,), 3j * rank)
    network.one_rank.grad = torch.full((2,), 3.0) if rank else None
    network.sparse.grad = (3 * torch.eye(2)[rank]).to_sparse()
    sgd = optim.SGD(network.parameters(), momentum=0.5)
    loss = {"loss": torch.tensor(3.0 * rank)}
    updater, weight = Updater(sgd, Rates(1.0)), processes.share(3).weight
    metrics, _ = updater.apply(1.0, loss, buffers, Checks(), processes, weight)
    moved = {name for name, parameter in network.named_parameters() if parameter in sgd.state}
    return {**network.state_dict(), **metrics, "drawn": network.drawn}, moved


def talk(processes):
    calls = []

    def fail(error):
        raise error

    with pytest.raises(UserError, match=r"^No such run\.$"):
        processes.from_first(lambda: fail(UserError("No such run.")))
    # A fault keeps its traceback where it happened.
    with pytest.raises(KeyError if processes.first else UserError, match="bug"):
        processes.from_first(lambda: fail(KeyError("bug")))
    value = processes.from_first(lambda: calls.append(1) or {"pid": os.getpid()})
    return processes.first, value, calls, processes.largest(5 * processes.rank - 2), processes.gather(calls)


def join_twice():
    hook, found = sys.excepthook, []
    for _ in range(2):
        with joined(CPU, PATIENCE) as processes:
            found.append(processes.largest(processes.rank))
    with pytest.raises(KeyError), joined(CPU, PATIENCE) as processes:
        raise KeyError(processes.largest(0))
    return found, dist.is_initialized(), sys.excepthook is hook


def join_the_callers_group():
    with mock.patch.object(sys, "excepthook"):
        dist.init_process_group("gloo")
    try:
        with mock.patch.dict(os.environ, WORLD_SIZE="1"), joined(CPU, PATIENCE) as processes:
            largest = processes.largest(processes.rank)
        total = torch.ones(1)
        dist.all_reduce(total)
        return largest, total.item()
    finally:
        dist.destroy_process_group()


def join_with_gpus():
    """What is asked of NCCL and CUDA. A second Gloo group stands in for NCCL's."""
    events, new_group, all_reduce = [], dist.new_group, dist.all_reduce
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))

    def stand_in(*, backend, timeout):
        events.append((backend, timeout.total_seconds(), current.return_value.__enter__.called))
        return new_group(backend="gloo", timeout=timeout)

    def note(tensor, op, group):
        events.append("host" if group is dist.group.WORLD else "device")
        all_reduce(tensor, op, group)

    with (
        mock.patch("torch.cuda.device") as current,
        mock.patch.multiple(dist, new_group=stand_in, all_reduce=note, is_nccl_available=lambda: True),
        mock.patch.object(dist.ProcessGroup, "abort", side_effect=lambda: events.append("abort")),
    ):
        with joined(device, PATIENCE) as processes:
            meta_job(processes).step(1)
            processes.largest(0)
        with pytest.raises(KeyError), joined(device, PATIENCE) as processes:
            raise KeyError(processes.gather(0))
    return events, current.call_args.args[0].index, dist.is_initialized()


def step_until_signalled(number, timeout):
    """The second process sends itself the signal before a step. Returns what the first then says."""
    with joined(CPU, timeout) as processes:
        job = meta_job(processes)
        if not processes.first:
            os.kill(os.getpid(), number)
        with pytest.raises(UserError) as error:
            job.step(1)
    return str(error.value)
