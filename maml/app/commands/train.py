"""``maml train``: reads the command line, then starts a run or a sweep, or resumes one."""

import argparse
from collections.abc import Sequence

from hydra.core.config_loader import ConfigLoader
from hydra.types import RunMode

from maml.app.config.composing import compose, config_loader, explaining_mistakes, own_hydra, quote_path
from maml.app.config.hydra_private import Hydra, flags_parser
from maml.app.runs.launch import launch
from maml.app.runs.resume import resume
from maml.app.sweep.planning import first_point, sweep
from maml.errors import UserError
from maml.training.storage.record import check_finite


def main(arguments: Sequence[str]) -> int:
    options = flags_parser().parse_intermixed_args(arguments)
    resumed, overrides = _take_resume(options.overrides)
    if options.experimental_rerun or options.shell_completion:
        raise UserError("There is no --shell-completion, and resume=RUN replaces --experimental-rerun.")
    if resumed not in ("auto", "null") and not (options.help or options.hydra_help):
        if options.multirun or options.cfg or options.info:
            raise UserError(
                "resume=RUN goes on with one run, and takes no such flag. To go on with a sweep, "
                "repeat its command with resume=auto hydra.sweep.dir=DIR."
            )
        check_finite(resume(options.overrides))
        return 0
    options.overrides = [quote_path(override, sweep=options.multirun) for override in overrides]
    name = options.config_name or "train"
    with own_hydra():
        with explaining_mistakes():
            loader = config_loader(options.config_dir, options.config_path)
            if _show(loader, name, options):
                return 0
            point = first_point(loader, options.overrides)
            config = compose(loader, point, name)
        if options.multirun or config.hydra.mode == RunMode.MULTIRUN:
            return sweep(loader, config, options.overrides, resume=resumed == "auto")
        for override in (override for override in options.overrides if override not in point):
            raise UserError(
                f"{override} is a sweep, so it needs -m (--multirun). Write a list as [1,2], "
                "and text with a comma as \"KEY='A,B'\"."
            )
        launch(loader, config, resume=resumed == "auto")
    return 0


def _take_resume(overrides: Sequence[str]) -> tuple[str, list[str]]:
    """The value of ``resume``, which says what to do with a config and is no part of one, and the rest."""
    values = [o.partition("=")[2] for o in overrides if o.lstrip("+").startswith("resume=")]
    others = [o for o in overrides if not o.lstrip("+").startswith("resume=")]
    if len(set(values)) > 1 or "" in values:
        raise UserError("resume takes one value: a run's folder, or auto.")
    return values[0] if values else "null", others


def _show(loader: ConfigLoader, name: str, options: argparse.Namespace) -> bool:
    """Have Hydra answer ``--help``, ``--cfg`` and the like. Returns whether there was such a flag."""
    hydra = Hydra("maml", loader)
    if options.help or options.hydra_help:
        (hydra.app_help if options.help else hydra.hydra_help)(name, flags_parser(), options)
    elif options.cfg:
        hydra.show_cfg(name, options.overrides, options.cfg, options.package, options.resolve)
    elif options.info:
        hydra.show_info(options.info, name, options.overrides)
    else:
        return False
    return True
