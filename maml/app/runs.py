"""Start a run, or go on with one."""

import gc
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from maml.app.config import check_config
from maml.app.device import choose_device
from maml.training.loop import Result, run_job
from maml.training.precision import check_precision
from maml.training.progress import policy_warnings_as_lines
from maml.training.randomness import deterministic_algorithms
from maml.training.run_folder import RunFolder


def train(config: DictConfig | Mapping[str, Any], folder: str | Path) -> Result:
    """Run the job that ``config`` describes, write it to ``folder``, and return its result."""
    checked = check_config(config)
    device = choose_device(checked.device)
    check_precision(checked.precision, device)
    resolved = asdict(checked)
    run = RunFolder(Path(folder))
    with policy_warnings_as_lines(), deterministic_algorithms() if checked.deterministic else nullcontext():
        # Built first, so that a mistake leaves the folder free for the next try.
        with _collector_paused():
            job = checked.build(device)
        run.claim(OmegaConf.to_yaml(resolved))
        return run_job(
            job,
            checked.trainer,
            run,
            config=resolved,
            seed=checked.seed,
            device=device,
            profile=checked.trainer.profile,
            curvature_every=checked.trainer.curvature_every,
        )


@contextmanager
def _collector_paused() -> Iterator[None]:
    """The first optimiser imports PyTorch's compiler, whose many objects set off full collections."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
