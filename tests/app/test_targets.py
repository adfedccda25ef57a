import sys

import pytest

import maml
from maml import UserError


def train(target):
    maml.train(maml.compose_config(["task=sinusoid", "model=custom", f"model._target_={target}"]), "run")


def test_a_failed_import_inside_a_package_is_not_taken_for_a_wrong_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "own_package").mkdir()
    (tmp_path / "own_package" / "nets.py").write_text("import not_installed_here")
    try:
        with pytest.raises(ModuleNotFoundError, match="not_installed_here"):
            train("own_package.nets.Net")
        with pytest.raises(UserError, match="was not found"):
            train("own_package.netts.Net")
    finally:
        sys.modules.pop("own_package", None)
