import pytest

from maml.app.cli import main


@pytest.mark.parametrize(("key", "value"), [("model", "null"), ("data", "3"), ("algorithm", "[1]")])
def test_a_target_that_is_no_text_asks_for_an_import_path(tmp_path, capsys, key, value):
    arguments = ["model=custom", "model._target_=torch.nn.Identity", f"++{key}._target_={value}"]
    assert main(["train", "task=sinusoid", *arguments, f"hydra.run.dir={tmp_path}"]) == 2
    assert f"{key} needs an import path" in capsys.readouterr().err
