"""The same as ``maml predict``."""

import sys

from maml.app.cli import main

if __name__ == "__main__":
    raise SystemExit(main(["predict", *sys.argv[1:]]))
