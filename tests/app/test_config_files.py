import re

import pytest

import maml

TASK = """# @package _global_
defaults: [omniglot, _self_]
task: café
data: {ways: 20}
optimizer: {lr: 3e-4}
"""


@pytest.fixture
def composed(tmp_path):
    def read(name, data):
        (tmp_path / "task").mkdir()
        (tmp_path / "task" / name).write_bytes(data)
        return maml.compose_config(["task=mine"], tmp_path)

    return read


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
@pytest.mark.parametrize("start", ["", "\ufeff", "# Twenty ways.\n\n", "---\n"])
def test_a_users_file_is_read(composed, line_end, start):
    config = composed("mine.yaml", (start + TASK).replace("\n", line_end).encode())
    assert (config.task, config.data.name, config.data.ways) == ("café", "omniglot", 20)
    assert config.optimizer.lr == 0.0003


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("mine.yaml", b"data:\n\tways: 3", r"not valid YAML.*mine.yaml.*line 2"),
        ("mine.yaml", TASK.encode("utf-16"), "not valid YAML in UTF-8"),
        ("mine.yaml", TASK.encode("cp1252"), "not valid YAML in UTF-8"),
        ("mine.yaml", b"seed: 1", "must start with '# @package _global_'"),
        ("mine.yaml", b"- 1", "must hold lines of the form"),
        ("mine.yml", TASK.encode(), "NAME.yaml"),
        ("omniglot.yaml", b"seed: 1", "never be read, because task=omniglot is built in"),
    ],
)
def test_a_file_that_hydra_would_misread_is_refused(composed, name, data, message):
    with pytest.raises(maml.UserError, match=re.compile(message, re.DOTALL)):
        composed(name, data)
