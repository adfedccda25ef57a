import os

import pytest

from maml.atomic import atomic_write


def test_a_failed_write_keeps_the_old_file(tmp_path):
    path = tmp_path / "a"
    path.write_bytes(b"old")

    def fail():
        with atomic_write(path) as file:
            file.write(b"new")
            raise OSError("disk full")

    with pytest.raises(OSError, match="disk full"):
        fail()
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"a": b"old"}


def test_overlapping_writers_do_not_mix(tmp_path):
    path = tmp_path / "a"
    with atomic_write(path) as first:
        first.write(b"first")
        with atomic_write(path) as second:
            second.write(b"the second")
        assert path.read_bytes() == b"the second"
    assert path.read_bytes() == b"first"


def test_what_a_killed_writer_left_is_removed_later(tmp_path):
    leftover = tmp_path / ".a[1].0123.part"
    leftover.touch()
    os.utime(leftover, (0, 0))
    with atomic_write(tmp_path / "a[1]"):
        pass
    assert [path.name for path in tmp_path.iterdir()] == ["a[1]"]
