import sys
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import numpy as np
import pytest

from maml.data.io.cache import cache_folder, cached, cached_rows
from maml.errors import UserError

ARRAYS = {"images": np.arange(40, dtype=np.uint8).reshape(2, 20), "names": np.array(["007", "é"])}


@pytest.fixture
def decode(cache):
    return Mock(return_value=ARRAYS)


@pytest.mark.skipif(sys.platform != "linux", reason="XDG is Linux's convention")
def test_the_folder_follows_xdg(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert cache_folder() == tmp_path / "maml-trainer"


def test_decodes_once_for_each_fingerprint_and_keeps_one_file(cache, decode):
    for fingerprint, calls in [("a", 1), ("a", 1), ("b", 2), ("b", 2)]:
        np.testing.assert_equal(cached("set", fingerprint, decode), ARRAYS)
        assert decode.call_count == calls
    assert len(list(cache.rglob("*.npz"))) == 1


def test_damage_anywhere_never_changes_the_result(cache, decode):
    cached("set", "a", decode)
    (path,) = cache.rglob("*.npz")
    whole = path.read_bytes()
    flipped = [whole[:at] + bytes([whole[at] ^ 0xFF]) + whole[at + 1 :] for at in range(0, len(whole), 7)]
    for damaged in [*flipped, b"", whole[: len(whole) // 2]]:
        path.write_bytes(damaged)
        np.testing.assert_equal(cached("set", "a", decode), ARRAYS)
    decode.reset_mock()
    cached("set", "a", decode)
    decode.assert_not_called()


def test_of_many_jobs_at_once_only_one_decodes(decode):
    decode.side_effect = lambda: time.sleep(0.1) or ARRAYS
    start = threading.Barrier(6)

    def job(_):
        start.wait()
        return cached("set", "a", decode)

    with ThreadPoolExecutor(6) as pool:
        np.testing.assert_equal(list(pool.map(job, range(6))), [ARRAYS] * 6)
    assert decode.call_count == 1


def test_works_where_the_file_system_has_no_locks(decode, monkeypatch):
    monkeypatch.setattr("filelock.FileLock", Mock(side_effect=NotImplementedError))
    for _ in range(2):
        np.testing.assert_equal(cached("set", "a", decode), ARRAYS)
    assert decode.call_count == 1


def test_a_cache_that_cannot_be_written_is_a_warning(cache, decode):
    cache.write_text("a file where the folder should be")
    with pytest.warns(UserWarning, match="XDG_CACHE_HOME"):
        np.testing.assert_equal(cached("set", "a", decode), ARRAYS)


def rows(decode, fingerprint="a"):
    return cached_rows("set", fingerprint, (2, 20), lambda: decode()["images"])


def test_rows_are_decoded_once_and_outlive_their_replacement(decode):
    first, again = rows(decode), rows(decode)
    assert decode.call_count == 1
    decode.return_value = {"images": ARRAYS["images"] + 1}
    np.testing.assert_equal([rows(decode, "b") - 1, first, again], [ARRAYS["images"]] * 3)


def test_rows_are_never_all_in_memory(cache):
    def decode():
        return (np.full(100_000, index, np.uint8) for index in range(200))

    tracemalloc.start()
    try:
        for _ in range(2):
            assert cached_rows("set", "a", (200, 100_000), decode)[:, -1].tolist() == list(range(200))
        assert tracemalloc.get_traced_memory()[1] < 2_000_000
    finally:
        tracemalloc.stop()


def test_damaged_rows_are_rebuilt(cache, decode):
    rows(decode)
    (path,) = cache.rglob("*.npy")
    whole = path.read_bytes()
    flipped = [whole[:at] + bytes([whole[at] ^ 0xFF]) + whole[at + 1 :] for at in range(0, len(whole), 7)]
    for damaged in [*flipped, b"", whole[:30], whole[:-1]]:
        path.write_bytes(damaged)
        np.testing.assert_equal(rows(decode), ARRAYS["images"])
        assert path.read_bytes() == whole
    np.testing.assert_equal(np.load(path), ARRAYS["images"])


@pytest.mark.parametrize("locks", [True, False])
def test_many_jobs_fill_the_rows_at_once(decode, monkeypatch, locks):
    if not locks:
        monkeypatch.setattr("filelock.FileLock", Mock(side_effect=NotImplementedError))
    decode.side_effect = lambda: time.sleep(0.1) or ARRAYS
    with ThreadPoolExecutor(6) as pool:
        np.testing.assert_equal(list(pool.map(rows, [decode] * 6)), [ARRAYS["images"]] * 6)
    assert decode.call_count == 1 or not locks


def test_rows_go_to_a_temporary_file_if_the_cache_cannot_be_written(cache, decode, monkeypatch):
    cache.write_text("a file where the folder should be")
    with pytest.warns(UserWarning, match="XDG_CACHE_HOME"):
        np.testing.assert_equal(rows(decode), ARRAYS["images"])
    monkeypatch.setattr("tempfile.tempdir", str(cache))
    with pytest.warns(UserWarning, match="XDG_CACHE_HOME"), pytest.raises(UserError, match="takes 40 bytes"):
        rows(decode)
