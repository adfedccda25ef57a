"""The same as ``maml train``."""

import sys

from maml.app.cli import main

if __name__ == "__main__":
    raise SystemExit(main(["train", *sys.argv[1:]]))
