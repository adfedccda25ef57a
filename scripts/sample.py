"""The same as ``maml sample``."""

import sys

from maml.app.cli import main

if __name__ == "__main__":
    raise SystemExit(main(["sample", *sys.argv[1:]]))
