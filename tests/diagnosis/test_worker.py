import os
import sys
from contextlib import closing
from functools import partial

import pytest

from maml.diagnosis.doctor import machine
from maml.diagnosis.doctor.worker import Worker, WorkerLost

pytestmark = pytest.mark.slow

MIB = 2**20
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


def test_a_spawned_process_is_kept_between_calls():
    with closing(Worker()) as worker:
        assert worker.call(os.getpid, 60) == worker.call(os.getpid, 60) != os.getpid()


@on_linux
def test_a_process_that_dies_or_grows_too_large_is_replaced(monkeypatch):
    monkeypatch.setattr(
        "maml.diagnosis.doctor.worker._START_METHOD", "fork"
    )  # Spares importing PyTorch again.
    # Not from the heap, where earlier tests may have left that much room.
    hoard = "import mmap, time; kept = mmap.mmap(-1, 200 << 20, mmap.MAP_PRIVATE); "
    hoard += "kept.write(b'x' * len(kept)); time.sleep(60)"
    with closing(Worker(machine.held_by(os.getpid()) + 100 * MIB)) as worker:
        with pytest.raises(WorkerLost, match="exit code 7"):
            worker.call(partial(os._exit, 7), 60)
        pid = worker.call(os.getpid, 60)
        with pytest.raises(WorkerLost, match="GiB of memory"):
            worker.call(partial(exec, hoard), 30)
        assert machine.held_by(pid) == 0
        assert worker.call(os.getpid, 60) != pid


MEMINFO = {"proc/meminfo": "MemTotal:  9000 kB\nMemAvailable:    4096 kB\n"}
V2, V1 = "sys/fs/cgroup/memory", "sys/fs/cgroup/memory/memory"


@pytest.mark.parametrize(
    ("files", "free"),
    [
        ({}, None),
        (MEMINFO, 4 * MIB),
        (MEMINFO | {f"{V2}.max": "max\n"}, 4 * MIB),
        (MEMINFO | {f"{V2}.max": "1000\n", f"{V2}.stat": "anon_thp 5\nanon 300\nfile 600\n"}, 700),
        (MEMINFO | {f"{V1}.limit_in_bytes": "1000\n", f"{V1}.stat": "rss 1\ntotal_rss 400\n"}, 600),
    ],
    ids=["unknown", "machine", "no limit", "cgroups v2", "cgroups v1"],
)
def test_a_containers_limit_counts(tmp_path, monkeypatch, files, free):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(machine, "_ROOT", tmp_path)
    assert machine.available() == free
