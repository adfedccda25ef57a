"""Each command in the docs is read by the real command line, up to the point where its work would start."""

import importlib
import re
import shlex
import shutil
from contextlib import suppress

import pytest
import torch
from omegaconf import OmegaConf

from maml.app.config.validate import check_config
from maml.app.runs.stored import open_run
from tests.support.commands import main
from tests.test_docs import PAGES, ROOT, name, tokens

COMMANDS = ("train", "evaluate", "predict", "export", "sample", "hessian", "doctor")
OURS = re.compile(r"(?:^|-m )maml (\w+)(.*)|^python scripts/(\w+)\.py(.*)")
PLACEHOLDER = re.compile(r"\b(ARGS|NAME|KEY)\b|\.\.\.")
STORED_RUNS = ROOT / "tests" / "fixtures" / "format_1"


def shell_lines(page):
    """Every line of a shell block, and each span of code in the text that sets a value."""
    for token in tokens(page):
        if token.type == "fence" and token.info.strip() == "sh":
            yield from map(str.strip, token.content.replace("\\\n", " ").splitlines())
        spans = (child.content for child in token.children or () if child.type == "code_inline")
        yield from (span for span in spans if "=" in span and not PLACEHOLDER.search(span))


def arguments_of(line):
    """What ``maml`` would get, or None if the line runs something else."""
    if made := re.match(r'make train(?: ARGS="(.*?)")?', line):
        line = f"maml train {made[1] or ''}"
    found = OURS.search(line)
    if not found or (found[3] and found[3] not in COMMANDS):
        return None
    return [found[1] or found[3], *shlex.split(found[2] or found[4] or "", comments=True)]


def save_files(page, folder):
    """A block of YAML, or of Python marked `py`, goes to the path that the paragraph before it names."""
    parsed = tokens(page)
    for index, token in enumerate(parsed):
        is_file = token.type == "fence" and (kind := token.info.strip()) in ("yaml", "py")
        if is_file and (path := re.search(rf"`(\S+\.{kind})`", parsed[index - 2].content)):
            (folder / path[1]).parent.mkdir(parents=True, exist_ok=True)
            (folder / path[1]).write_text(token.content, encoding="utf-8")


def provide_runs(arguments, folder):
    """A run that the reader would have made is stood in for. One that comes with the clone must be there."""
    for key, _, path in (argument.partition("=") for argument in arguments):
        if path.startswith("pretrained/"):
            shutil.copytree(ROOT / path, folder / path)
        elif key in ("run", "resume") and path != "auto":
            kind = "gan" if arguments[0] == "sample" or path == "GAN_RUN" else "meta"
            shutil.copytree(STORED_RUNS / kind, folder / path)
            shutil.copy(folder / path / "checkpoints" / "best.pt", folder / path / "checkpoints" / "last.pt")


class Accepted(BaseException):
    """The command has checked its arguments, and would now start. A sweep would outlive an `Exception`."""


@pytest.fixture
def accepts(tmp_path, monkeypatch):
    def train(config, *args, **kwargs):
        check_config(config)
        raise Accepted

    def sweep(loader, config, overrides, **kwargs):
        # Composing every job would take seconds, so the others' choices are only looked up.
        for group, _, values in (override.partition("=") for override in overrides):
            if choices := loader.get_group_options(group):
                assert set(values.split(",")) <= set(choices)
        train(OmegaConf.masked_copy(config, [key for key in config if key != "hydra"]))

    def open_and_stop(*args, **kwargs):
        open_run(*args, **kwargs)
        raise Accepted

    def examine(*args, **kwargs):
        raise Accepted

    stand_ins = {
        "runs.launch.train": train,
        "runs.resume.train": train,
        "commands.train.sweep": sweep,
        "commands.doctor.examine": examine,
        "commands.options.open_run": open_and_stop,
        **{f"commands.{command}.FrozenBackbone": examine for command in ("predict", "export")},
        "commands.doctor.choose_device": lambda device: torch.device("cpu"),
    }
    for place, stand_in in stand_ins.items():
        module, function = place.rsplit(".", 1)
        monkeypatch.setattr(importlib.import_module(f"maml.app.{module}"), function, stand_in)
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "examples" / "configs", tmp_path / "examples" / "configs")

    def accepts(arguments):
        provide_runs(arguments, tmp_path)
        with suppress(Accepted):
            return main(arguments) == 0
        return True

    return accepts


CASES = {tuple(words): page for page in PAGES for words in map(arguments_of, shell_lines(page)) if words}


@pytest.mark.slow
@pytest.mark.parametrize("arguments", CASES, ids=lambda words: f"{name(CASES[words])}: {' '.join(words)}")
def test_the_command_is_accepted(arguments, accepts, tmp_path):
    if any(word.endswith(".onnx") for word in arguments):
        pytest.importorskip("onnxruntime")
    save_files(CASES[arguments], tmp_path)
    assert accepts(list(arguments))


@pytest.mark.parametrize(
    "line",
    [
        "maml trian",
        'make train ARGS="trainer.steps=-1"',
        "torchrun --standalone -m maml train resume=RUN trainer.step=1",
        "python scripts/train.py data.shot=5",
        "maml train -m seed=0,1 data.ways=1",
    ],
)
def test_a_wrong_command_is_found(line, accepts):
    assert not accepts(arguments_of(line))


def test_every_command_has_an_example():
    assert {arguments[0] for arguments in CASES} == set(COMMANDS)


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_the_make_targets_and_scripts_exist(page, tmp_path):
    text, makefile = (file.read_text(encoding="utf-8") for file in (page, ROOT / "Makefile"))
    lines = "\n".join([*shell_lines(page), *re.findall(r"`(make .*?)`", text)])
    assert set(re.findall(r"^make (\w+)", lines, re.M)) <= set(re.findall(r"^(\w+):", makefile, re.M))
    save_files(page, tmp_path)
    for script in re.findall(r"python (\S+\.py)", text):
        assert (ROOT / script).exists() or (tmp_path / script).exists()
