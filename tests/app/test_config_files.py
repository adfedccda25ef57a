import pickle
import re

import pytest
from hydra import compose, initialize_config_module
from hydra._internal.sources_registry import SourcesRegistry
from hydra.core.singleton import Singleton

from maml.app.config.files import tolerant_config_files
from maml.app.config.validate import check_config
from maml.errors import UserError

TASK = """# @package _global_
defaults: [omniglot, _self_]
task: café
data: {ways: 20}
optimizer: {lr: 3e-4}
"""


@pytest.fixture
def composed(tmp_path):
    def read(contents):
        (tmp_path / "task").mkdir(exist_ok=True)
        for name, data in contents.items():
            (tmp_path / "task" / name).write_bytes(data)
        with tolerant_config_files(), initialize_config_module("maml.configs", version_base="1.3"):
            return check_config(compose("train", [f"hydra.searchpath=['file://{tmp_path}']", "task=mine"]))

    return read


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("mine.yaml", TASK.encode("utf-8-sig")),
        ("mine.yaml", TASK.replace("\n", "\r\n").encode("utf-16")),
        ("mine.YAML", TASK.encode("cp1252")),
        ("mine.yml", f"---\n# Twenty ways.\n\n{TASK}".encode()),
    ],
    ids=["bom", "utf-16", "windows-1252", "yml"],
)
def test_a_file_reads_the_same_however_it_was_saved(composed, name, data):
    config = composed({name: data})
    assert (config.task, config.data.name, config.data.ways) == ("café", "omniglot", 20)
    assert config.optimizer.lr == 0.0003


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ({"mine.yaml": b"data:\n\tways: 3"}, r"mine.yaml is not a valid config file.*line 2"),
        ({"mine.yaml": b"- 1"}, "mine.yaml must hold lines of the form"),
        ({"mine.yaml": b"seed: 1"}, "must start with the line '# @package _global_'"),
        ({"mine.yaml": b"", "mine.yml": b""}, "mine.yml are the same choice"),
        ({"omniglot.yaml": b"seed: 1"}, "never be read, because task=omniglot is built in"),
    ],
)
def test_a_mistake_names_the_file(composed, contents, message):
    with pytest.raises(UserError, match=re.compile(message, re.DOTALL)):
        composed(contents)


def test_workers_are_sent_the_reader_and_hydra_gets_its_own_back():
    with tolerant_config_files():
        sent = pickle.loads(pickle.dumps(Singleton.get_state()["instances"][SourcesRegistry]))
    assert sent.resolve("file").__module__ == "maml.app.config.files"
    assert SourcesRegistry.instance().resolve("file").__module__.startswith("hydra.")
