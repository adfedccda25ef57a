import runpy
import shutil
from pathlib import Path

import pytest

from maml.errors import UserError
from maml.training.storage.run_folder import RunFolder

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize(("kind", "finished"), [("meta", False), ("gan", True)])
def test_an_unfinished_run_or_a_gan_is_refused_and_leaves_no_copy(tmp_path, kind, finished):
    run = RunFolder(shutil.copytree(ROOT / "tests" / "fixtures" / "format_1" / kind, tmp_path / "run"))
    if finished:
        run.result.write_text("{}")
    with pytest.raises(UserError, match="not a finished meta-learning run"):
        runpy.run_path(str(ROOT / "scripts" / "publish_run.py"))["publish"](run, RunFolder(tmp_path / "copy"))
    assert not (tmp_path / "copy").exists()
