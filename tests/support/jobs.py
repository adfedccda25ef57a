"""The trainer's parts without a run around them, for what no command shows or a whole run makes slow."""

from pathlib import Path

import torch

import maml
from maml.app.config.validate import check_config
from maml.app.runs.stored import open_run
from maml.training.jobs.meta import MetaJob


def checked_config(overrides):
    """The config as a run would use it, with its defaults filled in."""
    return check_config(maml.compose_config(overrides))


def new_job(overrides):
    return checked_config(overrides).build(torch.device("cpu"))


def stored_job(folder, **options):
    return open_run(Path(folder), **options).restore(torch.device("cpu"))


def stored_data(folder, overrides=()):
    return open_run(Path(folder), overrides).load_data()


def skip_pictures(monkeypatch):
    """Drawing takes longer than a short run."""
    monkeypatch.setattr(MetaJob, "pictures", lambda job: {})
