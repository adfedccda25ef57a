"""The same as ``maml doctor``."""

import sys

from maml.app.cli import main

if __name__ == "__main__":
    raise SystemExit(main(["doctor", *sys.argv[1:]]))
