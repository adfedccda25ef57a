"""The commands, run in this process. `main(arguments)` is `maml ARGUMENTS`, and returns its exit status."""

import pkgutil
import runpy
import tomllib
from pathlib import Path
from unittest.mock import patch

_ROOT = Path(__file__).parents[2]
_PROJECT = tomllib.loads((_ROOT / "pyproject.toml").read_text("utf-8"))["project"]
# The function that an installed `maml` calls, wherever it lives.
main = pkgutil.resolve_name(_PROJECT["scripts"]["maml"])


def publish(run, copy):
    """`python scripts/publish_run.py RUN COPY`."""
    script = str(_ROOT / "scripts" / "publish_run.py")
    with patch("sys.argv", [script, str(run), str(copy)]):
        runpy.run_path(script, run_name="__main__")
