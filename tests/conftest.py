"""Shared by all tests. The library's tests also run where only PyTorch and pytest are installed."""

import gc
import importlib.util
import os
import socket
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path

import pytest
import torch

from maml import torch_private

if importlib.util.find_spec("hypothesis"):
    from hypothesis import HealthCheck, settings

    settings.register_profile(
        "repeatable",
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=[HealthCheck.too_slow],
    )
    settings.load_profile("repeatable")
    # It also draws constants from whichever modules are loaded, so examples would follow the tests' order.
    with suppress(ImportError):
        from hypothesis.internal.conjecture import providers
        from hypothesis.internal.constants_ast import Constants

        providers._get_local_constants = lambda: Constants()

# A GPU machine may lack any of these. Any other import that fails is an error.
_MAY_BE_MISSING = {
    *("PIL", "captum", "filelock", "hydra", "hypothesis", "matplotlib", "numba", "numpy", "omegaconf"),
    *("pillow_heif", "platformdirs", "pooch", "tabulate", "tensorboard", "torchvision", "tqdm", "yaml"),
}

# Read before any test changes the environment or the working directory.
_REAL_DATA = Path(os.environ["MAML_DATA"]).expanduser().resolve() if os.environ.get("MAML_DATA") else None
_NO_REAL_DATA = "set MAML_DATA to a folder that holds Omniglot"


def _missing_package(error):
    package = (error.name or "").partition(".")[0] if isinstance(error, ModuleNotFoundError) else None
    return package if package in _MAY_BE_MISSING and not importlib.util.find_spec(package) else None


class _Module(pytest.Module):
    """Skipped, by name, if it needs a package that is not installed."""

    def collect(self):
        try:
            return super().collect()
        except (self.CollectError, pytest.skip.Exception) as error:
            # pytest keeps the half-imported module, in which other test files would miss their names.
            sys.modules.pop(self.nodeid.removesuffix(".py").replace("/", "."), None)
            if package := _missing_package(error.__cause__):
                pytest.skip(f"{self.nodeid} needs {package}", allow_module_level=True)
            raise


def pytest_pycollect_makemodule(module_path, parent):
    return _Module.from_parent(parent, path=module_path)


def pytest_itemcollected(item):
    if item.get_closest_marker("real_data"):  # Whichever comes first must decode all of Omniglot.
        item.add_marker(pytest.mark.slow)


def pytest_collection_finish():
    """PyTorch and the collected tests are a million objects, which every full collection would walk."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(20_000)


@cache
def _is_simulated():
    """A simulated device has no cuDNN behind it."""
    try:
        torch.nn.GRU(1, 1, device="cuda")(torch.zeros(1, 1, device="cuda"))
    except RuntimeError as error:
        return "CUDNN_STATUS_NOT_INITIALIZED" in str(error)
    return False


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    if item.get_closest_marker("gpu") and _is_simulated():
        pytest.skip("needs a real GPU")
    if item.get_closest_marker("torchscript") and not hasattr(torch.jit, "script"):
        pytest.skip("needs TorchScript")
    if item.get_closest_marker("real_data") and _REAL_DATA is None:
        pytest.skip(_NO_REAL_DATA)


@pytest.fixture(scope="session")
def real_data_root():
    if _REAL_DATA is None:
        pytest.skip(_NO_REAL_DATA)
    # Otherwise the loader would start a download.
    if not _REAL_DATA.is_dir():
        pytest.fail(f"MAML_DATA is {_REAL_DATA}, which is not a folder")
    return _REAL_DATA


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        # The workers of a parallel run share it, so that Omniglot is decoded once.
        base = tmp_path_factory.getbasetemp()
        patch.setenv(
            "XDG_CACHE_HOME", str((base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "cache")
        )
        yield


@pytest.fixture(scope="session", autouse=True)
def _checkout_on_the_path(pytestconfig):
    """For the processes that tests start, since the checkout need not be installed."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(pytestconfig.rootpath), prepend=os.pathsep)
        yield


@pytest.fixture(autouse=True)
def _self_tests_done():
    """Or a self-test would first run inside whichever test comes first, with what that one has patched."""
    torch_private.failed_self_tests()


@pytest.fixture
def lone_tasks_are_batched():
    """Most tasks on their own run without `vmap`. With this they are batched, as a large ConvNet's is."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("maml.meta.engine.schedule._SMALL_TASK", 0)
        patch.setattr("maml.meta.engine.schedule._has_filters", lambda problem: True)
        yield


@pytest.fixture
def fresh_self_tests():
    """For a test that changes PyTorch: each private call proves itself again, then and afterwards."""
    torch_private.forget_self_tests()
    yield torch_private.forget_self_tests
    torch_private.forget_self_tests()


@pytest.fixture(scope="session")
def _downloaders():
    try:
        return [
            importlib.import_module(f"maml.data.sets.{n}") for n in ("omniglot", "cifar10", "fashion_mnist")
        ]
    except ModuleNotFoundError as error:
        if not _missing_package(error):
            raise
        return []


@pytest.fixture(autouse=True)
def refused_url(monkeypatch, _downloaders):
    """Point downloads at a loopback port that we hold and do not listen on, so none leaves the machine."""
    monkeypatch.setenv("no_proxy", "*")
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{held.getsockname()[1]}"
        for downloader in _downloaders:
            monkeypatch.setattr(downloader, "URL", url)
            monkeypatch.setattr("maml.data.io.download.RETRIES", 0)  # Pooch sleeps before each.
        yield url
