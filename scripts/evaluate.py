"""The same as ``maml evaluate``."""

import sys

from maml.app.cli import main

if __name__ == "__main__":
    raise SystemExit(main(["evaluate", *sys.argv[1:]]))
