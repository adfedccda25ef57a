import hashlib
import random
import threading

import pytest

from maml.data.io import download as module
from maml.data.io.download import download
from maml.errors import UserError

BODY = random.Random(0).randbytes(200_000)
MD5 = hashlib.md5(BODY).hexdigest()


@pytest.fixture
def url(server):
    server.files["/a.zip"] = BODY
    return f"{server.url}/a.zip"


@pytest.mark.parametrize("fault", [None, "unsized"])
def test_saves_the_file_and_nothing_else(server, url, tmp_path, fault):
    server.fault = fault
    download(url, tmp_path / "new" / "a.zip", md5=MD5)
    assert {path.name: path.read_bytes() for path in (tmp_path / "new").iterdir()} == {"a.zip": BODY}


@pytest.mark.parametrize(
    ("fault", "limit", "cause"),
    [
        ("cut", None, "100000 bytes read, 100000 more expected"),
        ("corrupt", None, f"MD5 sum is .*, not {MD5}"),
        ("stall", "STALL_SECONDS", "timed out"),
        ("silent", "CONNECT_SECONDS", "no answer within 0.2 seconds"),
    ],
)
def test_a_failure_is_named_and_leaves_nothing(server, url, tmp_path, monkeypatch, fault, limit, cause):
    server.fault = fault
    if limit:
        monkeypatch.setattr(module, limit, 0.2)
    with pytest.raises(UserError, match=cause):
        download(url, tmp_path / "a.zip", md5=MD5)
    assert not list(tmp_path.iterdir())


def test_a_missing_file_and_a_refusal_are_named(server, refused_url, tmp_path):
    for url, cause in [(server.url, "Not Found"), (refused_url, "refused")]:
        with pytest.raises(UserError, match=cause):
            download(f"{url}/a.zip", tmp_path / "new" / "a.zip", md5=MD5)
    assert not list(tmp_path.iterdir())


def test_a_name_look_up_that_hangs_is_given_up(url, tmp_path, monkeypatch):
    released = threading.Event()
    monkeypatch.setattr("socket.getaddrinfo", lambda *args: released.wait() and [])
    monkeypatch.setattr(module, "CONNECT_SECONDS", 0.05)
    try:
        with pytest.raises(UserError, match="no answer"):
            download(url, tmp_path / "a.zip", md5=MD5)
    finally:
        released.set()


def test_ctrl_c_part_way_leaves_nothing(url, tmp_path, monkeypatch):
    seen = []

    def interrupt(bar, count):
        seen.extend(path.suffix for path in tmp_path.iterdir())
        raise KeyboardInterrupt

    monkeypatch.setattr(module.tqdm, "update", interrupt)
    with pytest.raises(KeyboardInterrupt):
        download(url, tmp_path / "a.zip", md5=MD5)
    assert seen == [".part"]
    assert not list(tmp_path.iterdir())


def test_a_terminal_gets_a_progress_bar(url, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    download(url, tmp_path / "a.zip", md5=MD5)
    assert "a.zip: 100%" in capsys.readouterr().err
