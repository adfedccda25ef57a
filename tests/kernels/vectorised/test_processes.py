"""What a fresh process loads, compiles and survives."""

import os
import platform
import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow

pytest.importorskip("numba")
PRELUDE = """
import sys, torch, maml, torch.nn.functional as F
from torch import nn
model = nn.Sequential(nn.Conv2d(2, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(128, 3))
tasks = torch.randn(4, 3, 2, 6, 6), torch.arange(3).expand(4, 3)
def blur(x):
    with maml.Policy("native") as policy:
        assert torch.conv1d(x.expand(2, 16, 9000), torch.ones(16, 1, 3), groups=16).eq(3 * x).all()
    return policy.report().rows[0].kernel
"""


def printed(code, **environment):
    command, environment = [sys.executable, "-c", PRELUDE + code], os.environ | environment
    run = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert run.returncode == 0, run.stderr
    return run.stdout


def test_a_one_off_call_loads_no_compiler():
    code = """
maml.meta_backward(model, F.cross_entropy, tasks, tasks, steps=12)
maml.hvp(model, F.cross_entropy, (tasks[0][0], tasks[1][0]), dict(model.named_parameters()))
print("numba" in sys.modules, max(row.calls for row in maml.Policy.current().report().rows) > 20)
"""
    assert printed(code) == "False True\n"


def test_without_numba_everything_runs_and_the_report_says_what_is_missing():
    code = """
sys.modules["numba"] = None
for route in ("native", "auto"):
    with maml.Policy(route) as policy:
        for _ in range(12):
            maml.meta_backward(model, F.cross_entropy, tasks, tasks)
    report = policy.report()
    print("pip install numba" in str(report), any("vectorised loops" in row.kernel for row in report.rows))
"""
    assert printed(code) == "True False\n" * 2


def test_a_second_process_compiles_nothing_unless_the_cache_is_damaged(tmp_path):
    def saved_and_loaded():
        log = printed("blur(torch.ones(1))", NUMBA_CACHE_DIR=str(tmp_path), NUMBA_DEBUG_CACHE="1")
        return "data saved" in log, "data loaded" in log

    assert saved_and_loaded() == (True, False)
    for file in tmp_path.rglob("*.nbc"):  # The file still unpickles, and holds broken machine code.
        content = file.read_bytes()
        file.write_bytes(content[:200] + bytes(500) + content[700:])
    assert [saved_and_loaded(), saved_and_loaded()] == [(True, False), (False, True)]


@pytest.mark.skipif(platform.machine() != "x86_64", reason="names an x86 processor")
def test_the_width_follows_the_processor():
    kernel = printed("print(blur(torch.ones(1)))", NUMBA_CPU_NAME="x86-64", NUMBA_CPU_FEATURES="")
    assert kernel == "vectorised loops (128-bit)\n"


@pytest.mark.skipif(sys.platform != "linux", reason="forks, and counts threads in /proc")
def test_it_starts_no_thread_of_its_own_and_forked_loaders_use_it_too():
    code = """
import os
torch.set_num_threads(2)
torch.ones(2**20).sum()
# Proofs run on short-lived threads, and Numba loads SciPy's BLAS with its idle ones.
maml.torch_private.failed_self_tests()
import scipy.linalg
threads = set(os.listdir("/proc/self/task"))
blur(torch.ones(1))
assert set(os.listdir("/proc/self/task")) <= threads
loader = torch.utils.data.DataLoader(
    torch.ones(4, 1), None, num_workers=2, collate_fn=blur, multiprocessing_context="fork"
)
print({kernel[:10] for kernel in [*loader, blur(torch.ones(1))]})
"""
    assert printed(code) == "{'vectorised'}\n"
