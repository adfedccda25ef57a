import sys
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import numpy as np
import pytest

from maml.data.io.cache import cache_folder, cached

ROWS = np.array([("007", range(20)), ("é", range(20, 40))], [("name", "U3"), ("image", "u1", 20)])


@pytest.fixture
def decode(cache):
    return Mock(return_value=[ROWS[:1], ROWS[1:]])


@pytest.mark.skipif(sys.platform != "linux", reason="XDG is Linux's convention")
def test_the_folder_follows_xdg(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert cache_folder() == tmp_path / "maml-trainer"


def test_decodes_once_for_each_stamp_and_keeps_one_file(cache, decode):
    for stamp, calls in [("a", 1), ("a", 1), ("b", 2), ("b", 2)]:
        np.testing.assert_equal(cached("set", stamp, decode), ROWS)
        assert decode.call_count == calls
    assert len(list(cache.rglob("*.npy"))) == 1


@pytest.mark.filterwarnings("ignore")  # NumPy warns of some damaged headers.
def test_damage_anywhere_never_changes_the_result(cache, decode):
    cached("set", "a", decode)
    (path,) = cache.rglob("*.npy")
    whole = path.read_bytes()
    flipped = [whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in range(0, len(whole), 7)]
    for damaged in [*flipped, b"", whole[:30], whole[:-1]]:
        path.write_bytes(damaged)
        np.testing.assert_array_equal(cached("set", "a", decode), ROWS, strict=True)
    assert path.read_bytes() == whole


@pytest.mark.parametrize("locks", [True, False])
def test_many_jobs_at_once(decode, monkeypatch, locks):
    if not locks:
        monkeypatch.setattr("filelock.FileLock", Mock(side_effect=NotImplementedError))
    decode.side_effect = lambda: time.sleep(0.1) or [ROWS]
    with ThreadPoolExecutor(6) as pool:
        np.testing.assert_equal(list(pool.map(lambda _: cached("set", "a", decode), range(6))), [ROWS] * 6)
    assert decode.call_count == 1 or not locks


def test_a_cache_that_cannot_be_written_is_a_warning(cache, decode):
    cache.write_text("a file where the folder should be")
    with pytest.warns(UserWarning, match="XDG_CACHE_HOME"):
        np.testing.assert_equal(cached("set", "a", decode), ROWS)


def test_rows_outlive_their_replacement(decode):
    first = cached("set", "a", decode)
    np.testing.assert_equal([cached("set", "b", lambda: [ROWS[::-1]]), first], [ROWS[::-1], ROWS])


def test_rows_are_never_all_in_memory(cache):
    def decode():
        return (np.full((1, 100_000), index, np.uint8) for index in range(200))

    tracemalloc.start()
    try:
        for _ in range(2):
            assert cached("set", "a", decode)[:, -1].tolist() == list(range(200))
        assert tracemalloc.get_traced_memory()[1] < 2_000_000
    finally:
        tracemalloc.stop()
