"""Command lines of runs that take a moment, their random numbers, and where a run ended."""

import hashlib

import torch

_BOTH = ["deterministic=true", "trainer.steps=12", "trainer.log_every=2", "trainer.checkpoint_every=2"]
_BOTH += ["trainer.validate_every=5", "optimizer.schedule=cosine"]
META = [
    *_BOTH,
    *("algorithm=maml_pp", "algorithm.first_order_until=3", "algorithm.inner_steps=2", "model.filters=4"),
    *("algorithm.batch_norm=running", "algorithm.test_inner_steps=2", "trainer.tasks_per_step=2"),
    *("trainer.validation_tasks=2", "trainer.test_tasks=2"),
]
GAN = [
    *_BOTH,
    *("task=gan_toy", "model.width=8", "algorithm.critic_steps=2", "algorithm.penalty_every=3"),
    *("trainer.batch_size=8", "trainer.validation_samples=16", "trainer.test_samples=16"),
]
_OF_THE_ATTEMPT = ("events", "seconds_in_steps", "kernel_plan", "config", "choices", "working_folder")


def stream(seed, purpose, index=0):
    """The generator from which a run draws its tasks. A stored run's figures hold only while it stays so."""
    digest = hashlib.sha256(f"{seed}/{purpose}/{index}".encode()).digest()
    return torch.Generator().manual_seed(int.from_bytes(digest[:8], "little"))


def flatten(values, prefix=""):
    """Nested dicts by dotted keys."""
    flat = {}
    for key, value in values.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat


def learnt(folder, name="last"):
    """All of a checkpoint that an interruption must not change, with tensors as exact lists."""
    state = flatten(torch.load(folder / "checkpoints" / f"{name}.pt", weights_only=True))
    return {
        key: value.tolist() if isinstance(value, torch.Tensor) else value
        for key, value in state.items()
        if not key.startswith(_OF_THE_ATTEMPT)
    }
