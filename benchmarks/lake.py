"""A run's error on Lake's task, through `predict` with its defaults, so that each query is labelled alone.

The run must have been trained with `data.split=lake`, or it has seen some of the test's alphabets.

python -m benchmarks.lake pretrained/omniglot-lake
"""

import argparse
from collections.abc import Sequence

import torch
from torch import Tensor

import maml
from maml.data import load_omniglot
from maml.randomness import stream


def errors(run: str, tasks: int, split: str = "test", root: str | None = None) -> Tensor:
    """Each task's share of wrong labels."""
    trained = maml.load_run(run)
    data = load_omniglot(root, ways=20, shots=1, queries=1, split="lake", within_alphabet=True)
    episodes = getattr(data, split).sample(tasks, stream(0, "lake"))
    shares = []
    for support, labels, query, truth in zip(*episodes.support, *episodes.query, strict=True):
        given = trained.predict((support, labels), query).labels
        shares.append((torch.tensor(given) != truth).double().mean())
    return torch.stack(shares)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("--tasks", type=int, default=500, help="of 20 trials each")
    parser.add_argument("--split", choices=["validation", "test"], default="test")
    options = parser.parse_args(arguments)
    found = 100 * errors(options.run, options.tasks, options.split)
    interval = 1.96 * found.std() / len(found) ** 0.5
    print(f"Error {found.mean():.1f} ± {interval:.1f} % (95 % interval) on {20 * len(found):,} trials")


if __name__ == "__main__":
    main()
