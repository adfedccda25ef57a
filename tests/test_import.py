import subprocess
import sys

import maml


def test_the_public_names():
    assert {"GaussNewton", "Hessian", "Objective", "Policy", "adapt", "meta_backward"} <= set(maml.__all__)
    assert all(getattr(maml, name).__doc__ for name in maml.__all__)


def test_importing_loads_no_application_library():
    code = "import sys, maml; print(*sys.modules)"
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    loaded = {name.partition(".")[0] for name in run.stdout.split()}
    assert "torch" in loaded
    assert not loaded & {"hydra", "omegaconf", "tensorboard", "torchvision", "matplotlib", "numba", "scipy"}
