"""Every example in a docstring runs as a reader would paste it, and prints what it says."""

import doctest
import importlib
import warnings
from pathlib import Path

import pytest
import torch

import maml

ROOT = Path(__file__).resolve().parents[1]
SOURCES = [file for file in sorted(ROOT.glob("maml/**/*.py")) if ">>>" in file.read_text(encoding="utf-8")]
MODULES = [".".join(file.relative_to(ROOT).with_suffix("").parts) for file in SOURCES]


def examples_of(module):
    """With no names but those that an example imports itself."""
    found = doctest.DocTestFinder().find(importlib.import_module(module.removesuffix(".__init__")), globs={})
    return [docstring for docstring in found if docstring.examples]


@pytest.mark.parametrize(("source", "module"), list(zip(SOURCES, MODULES, strict=True)), ids=MODULES)
def test_the_examples_run(source, module, tmp_path, monkeypatch):
    if module.startswith(("maml.app", "maml.data")):
        pytest.importorskip("hydra")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "pretrained").symlink_to(ROOT / "pretrained")
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    for docstring in examples_of(module):
        with torch.random.fork_rng(devices=[]), warnings.catch_warnings():
            torch.manual_seed(0)
            warnings.simplefilter("error", maml.PolicyWarning)
            runner.run(docstring)
    # The count shows an example that is skipped, or that stands where the finder does not look.
    assert (runner.failures, runner.tries) == (0, source.read_text(encoding="utf-8").count(">>> "))


@pytest.mark.parametrize("name", maml.__all__)
def test_each_export_has_an_example(name):
    if name in maml._LAZY:
        pytest.importorskip("hydra")
    thing = getattr(maml, name)
    is_error = isinstance(thing, type) and issubclass(thing, Exception)
    assert thing.__doc__
    assert is_error or ">>> " in thing.__doc__
