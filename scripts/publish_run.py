"""Copy a finished run's best weights for others to use: python scripts/publish_run.py RUN FOLDER

The copy has no optimiser state, so it can be evaluated and adapted but not resumed.
"""

import argparse
import shutil
import sys
from pathlib import Path

from omegaconf import OmegaConf

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # The checkout need not be installed.

from maml.errors import UserError
from maml.training.storage.checkpoint import load_checkpoint, save_checkpoint
from maml.training.storage.run_folder import RunFolder

# The others are for resuming, or describe the machine that trained it.
KEPT = (
    "model",
    "backbone",
    "algorithm",
    "head",
    "learner",
    "data",
    "config",
    "choices",
    "step",
    "best_step",
    "best_score",
    "skipped_steps",
    "inventory",
)


def publish(run: RunFolder, copy: RunFolder) -> None:
    state = {key: value for key, value in load_checkpoint(run.best).items() if key in KEPT}
    if "algorithm" not in state or not run.result.exists():
        raise UserError(f"{run.path} is not a finished meta-learning run.")
    config = state["config"]
    config["data"]["root"] = config["policy"]["plan"] = config["model"]["state_dict"] = None
    copy.claim(OmegaConf.to_yaml(config))
    save_checkpoint(copy.best, state)
    shutil.copyfile(run.result, copy.result)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="of meta-learning")
    parser.add_argument("folder", type=Path)
    options = parser.parse_args()
    try:
        publish(RunFolder(options.run), RunFolder(options.folder))
    except UserError as error:
        parser.error(str(error))
