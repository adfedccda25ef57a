"""``maml train resume=RUN``."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from maml.app.config.arguments import key_of, read_arguments
from maml.app.config.overrides import OPEN_KEYS, apply_overrides
from maml.app.runs.continuation import recorded_config
from maml.app.runs.start import train
from maml.app.runs.stored import explain_missing_run, root_is_foreign, stored_config
from maml.data.io.download import foreign_root
from maml.errors import UserError
from maml.training.storage.checkpoint import recover
from maml.training.storage.record import Result
from maml.training.storage.run_folder import RunFolder


@dataclass(frozen=True)
class _Options:
    resume: Path
    trust: bool = False


def resume(arguments: Sequence[str]) -> Result:
    """Go on with the run's own config. The command that started it, plus ``resume=RUN``, does too."""
    own = [word for word in arguments if key_of(word) in ("resume", "trust")]
    options = read_arguments(_Options, own)
    run = RunFolder(options.resume)
    if not run.holds_run():
        raise UserError(explain_missing_run(run.path))
    found = recover(run)
    recorded = recorded_config(run, found.state)
    choices = {"task": recorded.get("task"), **(found.state or {}).get("choices", {})}
    overrides = [
        word for word in arguments if word not in own and not _restates(word, run, choices, recorded)
    ]
    file, working_folder = found.file or run.config, (found.state or {}).get("working_folder")
    config, replaced = stored_config(recorded, file, overrides, working_folder, trust=options.trust)
    for note in replaced.values():
        print(note)
    with foreign_root(root_is_foreign(overrides, trust=options.trust)):
        return train(apply_overrides(asdict(config), overrides, {}), run.path, resume=True, choices=choices)


def _restates(argument: str, run: RunFolder, choices: dict[str, Any], config: dict[str, Any]) -> bool:
    """Whether it names the folder or a group's choice that the run has. Another one is refused."""
    key, value = key_of(argument), argument.partition("=")[2].strip("'\"")
    if key == "hydra.run.dir":
        if Path(value).expanduser().resolve() != run.path.resolve():
            raise UserError(
                f"A run goes on in its own folder, {run.path}. Leave out {argument}, or copy the run."
            )
        return True
    if key not in choices and (key in OPEN_KEYS or not isinstance(config.get(key), dict)):
        return False
    # A run that has no checkpoint, or that Python started, knows only the names of its sections.
    chosen = choices[key] if key in choices else config[key].get("name")
    if value != chosen:
        has = f"has {key}={chosen}" if chosen else f"has its {key} settled"
        raise UserError(f"{argument} contradicts the run in {run.path}, which {has}. Leave it out.")
    return True
