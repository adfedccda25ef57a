"""From a checked config to a job."""

import re

import torch

from maml.app.schema import TrainConfig
from maml.errors import UserError
from maml.policy.policy import Policy
from maml.training.meta_job import MetaJob
from maml.training.randomness import seeded


def choose_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cpu":
        return torch.device(name)
    match = re.fullmatch(r"cuda(?::(\d+))?", name)
    if match is None:
        raise UserError(f"device cannot be {name!r}. The choices are: auto, cpu, cuda, cuda:N.")
    index, count = int(match[1] or 0), torch.cuda.device_count()
    if index >= count:
        other = "device=cuda:0" if count else "device=cpu"
        raise UserError(f"device={name}, but the number of CUDA devices here is {count}. Use {other}.")
    return torch.device("cuda", index)


def build_job(config: TrainConfig, device: torch.device) -> MetaJob:
    tasks = config.data.load()
    # Initialised on the CPU, so that a seed gives the same weights on every device.
    with seeded(device, config.seed, "model"):
        model = config.model.build(tasks).to(device)
    return MetaJob(
        model=model,
        optimizer=config.optimizer.build(model.parameters()),
        tasks=tasks,
        algorithm=config.algorithm,
        policy=Policy(config.policy.route, deterministic=config.deterministic),
        device=device,
        seed=config.seed,
        tasks_per_step=config.trainer.tasks_per_step,
        validation_tasks=config.trainer.validation_tasks,
        test_tasks=config.trainer.test_tasks,
    )
