"""From a checked config to a job."""

import torch

from maml.app.schema import TrainConfig
from maml.training.meta_job import MetaJob
from maml.training.randomness import seeded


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
        policy=config.policy.build(deterministic=config.deterministic),
        device=device,
        seed=config.seed,
        tasks_per_step=config.trainer.tasks_per_step,
        validation_tasks=config.trainer.validation_tasks,
        test_tasks=config.trainer.test_tasks,
        precision=config.precision,
        memory_budget=config.trainer.budget_bytes(),
        tasks_per_batch=config.trainer.tasks_per_batch,
    )
