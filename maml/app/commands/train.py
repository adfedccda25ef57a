"""``maml train``: reads the command line, then starts a run or a sweep, or resumes one."""

import argparse
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import hydra
from hydra.types import RunMode

from maml.app.config.composing import BUILT_IN, compose, config_loader, explaining_mistakes, own_hydra
from maml.app.config.hydra_private import hiding_group, replacing
from maml.app.config.overrides import quote_path
from maml.app.runs.launch import launch
from maml.app.runs.resume import resume
from maml.app.sweep.planning import first_point, sweep
from maml.errors import UserError
from maml.training.storage.record import check_finite


def main(arguments: Sequence[str]) -> int:
    options = _parser().parse_intermixed_args(arguments)
    resumed, overrides = _take_resume(options.overrides)
    if options.experimental_rerun:
        raise UserError("--experimental-rerun is not supported. Use resume=RUN.")
    if resumed not in ("auto", "null") and not (options.help or options.hydra_help):
        if options.multirun:
            raise UserError(
                "resume=RUN goes on with one run. To go on with a sweep, repeat its command "
                "with resume=auto hydra.sweep.dir=DIR."
            )
        check_finite(resume(arguments))
        return 0
    with own_hydra():
        if options.help or options.hydra_help or options.cfg or options.info or options.shell_completion:
            _show([argument for argument in arguments if argument not in options.overrides], overrides)
            return 0
        return _start(options, overrides, resume=resumed == "auto")


def _parser() -> argparse.ArgumentParser:
    """Hydra's flags. Hydra itself answers those that only show something."""
    parser = argparse.ArgumentParser("maml train", add_help=False)
    parser.add_argument("overrides", nargs="*")
    for flags in (
        "--help -h",
        "--hydra-help",
        "--resolve",
        "--run -r",
        "--multirun -m",
        "--shell-completion -sc",
    ):
        parser.add_argument(*flags.split(), action="store_true")
    for flags in (
        "--package -p",
        "--config-path -cp",
        "--config-name -cn",
        "--config-dir -cd",
        "--experimental-rerun",
    ):
        parser.add_argument(*flags.split())
    parser.add_argument("--cfg", "-c", choices=["job", "hydra", "all"])
    parser.add_argument("--info", "-i", nargs="?", const="all")
    parser.add_argument("--version", action="version", version=f"Hydra {hydra.__version__}")
    return parser


def _take_resume(overrides: Sequence[str]) -> tuple[str, list[str]]:
    """The value of ``resume``, which says what to do with a config and is no part of one, and the rest."""
    values = [o.partition("=")[2] for o in overrides if o.lstrip("+").startswith("resume=")]
    others = [o for o in overrides if not o.lstrip("+").startswith("resume=")]
    if len(set(values)) > 1 or "" in values:
        raise UserError("resume takes one value: a run's folder, or auto.")
    return values[0] if values else "null", others


def _start(options: argparse.Namespace, overrides: list[str], *, resume: bool) -> int:
    main_path = options.config_path or BUILT_IN
    quoted = [quote_path(override, sweep=options.multirun) for override in overrides]
    with explaining_mistakes():
        loader = config_loader(
            options.config_dir, main_path if "://" in main_path else os.path.abspath(main_path)
        )
        point = first_point(loader, quoted)
        config = compose(loader, point, options.config_name or "train")
    if options.multirun or config.hydra.mode == RunMode.MULTIRUN:
        return sweep(loader, config, quoted, resume=resume)
    for override in (override for override in quoted if override not in point):
        raise UserError(
            f"{override} is a sweep, so it needs -m (--multirun). Write a list as [1,2], "
            "and text with a comma as \"KEY='A,B'\"."
        )
    launch(loader, config, resume=resume)
    return 0


def _show(flags: list[str], overrides: list[str]) -> None:
    """``--help``, ``--cfg`` and the like, which train nothing."""
    show = hydra.main(config_path=BUILT_IN, config_name="train", version_base="1.3")(lambda config: None)
    # Without the variable, Hydra prints errors in its own way.
    with (
        explaining_mistakes(),
        hiding_group("tuning"),  # The other groups' choices pick its file.
        _as_program([*map(quote_path, overrides), *flags]),
        replacing(os, "environ", os.environ | {"HYDRA_FULL_ERROR": "1"}),
    ):
        show()


@contextmanager
def _as_program(arguments: Sequence[str]) -> Iterator[None]:
    """Hydra's parser reads ``sys.argv``, and has a lazy help text that Python 3.14's argparse refuses."""
    add_argument = argparse.ArgumentParser.add_argument

    def add_with_plain_help(parser: argparse.ArgumentParser, *names: str, **options: Any) -> argparse.Action:
        if sys.version_info >= (3, 14) and not isinstance(options.get("help"), str | None):
            options["help"] = repr(options["help"])
        return add_argument(parser, *names, **options)

    with (
        replacing(sys, "argv", ["maml train", *arguments]),
        replacing(argparse.ArgumentParser, "add_argument", add_with_plain_help),
    ):
        yield
