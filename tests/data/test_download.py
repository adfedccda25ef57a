import hashlib
import os
import random
from unittest.mock import Mock

import pytest

from maml import UserError
from maml.data.io import download as module
from maml.data.io.download import download

BODY = random.Random(0).randbytes(200_000)
MD5 = hashlib.md5(BODY).hexdigest()


@pytest.fixture
def url(server):
    server.files["/a.zip"] = BODY
    return server.url


@pytest.mark.parametrize("fault", [None, "unsized"])
def test_saves_the_file_and_nothing_else(server, url, tmp_path, fault):
    server.fault = fault
    download(url, tmp_path / "new" / "a.zip", MD5)
    assert {path.name: path.read_bytes() for path in (tmp_path / "new").iterdir()} == {"a.zip": BODY}


@pytest.mark.skipif(os.name == "nt", reason="permission bits")
def test_the_file_is_as_shared_as_its_folder(url, tmp_path):
    tmp_path.chmod(0o750)
    assert download(url, tmp_path / "a.zip", MD5).stat().st_mode & 0o777 == 0o640


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("cut", "100000 bytes read, 100000 more expected"),
        ("corrupt", f"expected md5:{MD5}"),
        ("stall", "timed out"),
        ("silent", "timed out"),
    ],
)
def test_a_failure_is_named_and_leaves_nothing(server, url, tmp_path, monkeypatch, fault, cause):
    server.fault = fault
    if cause == "timed out":
        monkeypatch.setattr(module, "TIMEOUT_SECONDS", 0.2)
    with pytest.raises(UserError, match=cause):
        download(url, tmp_path / "a.zip", MD5)
    assert not list(tmp_path.iterdir())


def test_a_failure_is_tried_again(server, url, tmp_path, monkeypatch):
    server.fault = "cut"
    monkeypatch.setattr(module, "RETRIES", 1)
    monkeypatch.setattr("pooch.core.time", Mock(sleep=lambda _: setattr(server, "fault", None)))
    assert download(url, tmp_path / "a.zip", MD5).read_bytes() == BODY
    assert len(server.requests) == 2


def test_a_missing_file_and_a_refusal_are_named(server, refused_url, tmp_path):
    for url, cause in [(server.url, "Not Found"), (refused_url, "refused")]:
        with pytest.raises(UserError, match=cause):
            download(url, tmp_path / "a.zip", MD5)
    assert not list(tmp_path.iterdir())


def test_a_terminal_gets_a_progress_bar(url, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    download(url, tmp_path / "a.zip", MD5)
    assert "100%" in capsys.readouterr().err
