"""``python -m maml``: the same as ``maml``."""

from maml.app.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
