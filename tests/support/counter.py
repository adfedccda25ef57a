"""A job that has nothing to do with meta-learning, and ways to read what its run wrote."""

import math

import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

from maml import Policy
from maml.training.job import Evaluation, Job
from maml.training.loop import Schedule, run_job
from maml.training.storage.callbacks import Callbacks
from maml.training.storage.checkpoint import recover
from maml.training.storage.record import Origin
from maml.training.storage.run_folder import RunFolder
from maml.training.updates import Checks


class Counter(Job):
    """Its one weight is the number of steps taken, and it is at its best at ``peak``.

    ``during`` gives a function to call in a step, by the step's number.
    """

    description = "a counter"
    unit = "beans"
    units_per_step = 3
    divergence_advice = "Count slower."

    def __init__(self, peak=4, diverges_at=None, during=None):
        super().__init__(policy=Policy(), device=torch.device("cpu"), seed=0)
        self.weight = torch.zeros(())
        self.peak, self.diverges_at = peak, diverges_at
        self.draws, self.during = [], during or {}

    def launch(self, step):
        self.during.get(step, lambda: None)()
        self.weight = self.weight + (math.nan if step == self.diverges_at else 1)
        self.draws.append(torch.rand(()).item())
        return {"loss": self.weight, **({"rare": 10 * self.weight} if step % 3 == 0 else {})}, Checks()

    def validate(self):
        torch.rand(5)
        weight = self.weight.item()
        return Evaluation({"weight": weight}, -abs(weight - self.peak), f"weight {weight}", {"data": "beans"})

    test = validate

    def pictures(self):
        return {"bean": torch.zeros(3, 4, 4, dtype=torch.uint8)}

    def landscapes(self):
        return []

    def state_dict(self):
        return {"model": {"weight": self.weight}}

    def load_state_dict(self, state):
        self.weight = state["model"]["weight"]


def run(job, path, steps=7, log_every=3, validate_every=2, checkpoint_every=5, skip_limit=10):
    """Start a run, or go on with the one at ``path``."""
    folder = RunFolder(path)
    saved = recover(folder).state
    if saved:
        job.load_state_dict(saved)
    elif not folder.holds_run():
        folder.claim("note: <b>*as typed*</b>\n")
    schedule = Schedule(
        steps, log_every, validate_every, checkpoint_every, profile=False, skip_limit=skip_limit
    )
    config = {"trainer": {"steps": steps}, "sizes": [1, 2], "root": None}
    return run_job(job, schedule, folder, Origin(config), saved, Callbacks())


def checkpoint(path, name):
    return torch.load(path / "checkpoints" / f"{name}.pt", weights_only=True)


def scalars(path, tag):
    return {event.step: event.value for event in EventAccumulator(str(path)).Reload().Scalars(tag)}


def logged_steps(path):
    """By tag, the step of each event that no later start has purged. TensorBoard would also hide repeats."""
    steps = {}
    for file in sorted(path.glob("*tfevents*")):
        for event in LegacyEventFileLoader(str(file)).Load():
            if event.session_log.status == event.session_log.START:
                steps = {tag: [step for step in old if step < event.step] for tag, old in steps.items()}
            for value in event.summary.value:
                steps.setdefault(value.tag, []).append(event.step)
    return {tag: found for tag, found in steps.items() if found}
