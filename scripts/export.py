"""The same as ``maml export``."""

import sys

from maml.app.cli import main

if __name__ == "__main__":
    raise SystemExit(main(["export", *sys.argv[1:]]))
