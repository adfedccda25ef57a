"""Write two small folders of Fashion-MNIST's test pictures, for the tutorial on photos.

`labelled` gets a subfolder of five pictures for each of five garments, and `unlabelled` 30 other pictures.
"""

from pathlib import Path

import torch
from torchvision.utils import save_image

from maml.data import load_fashion_mnist

GARMENTS = ("Bag", "Dress", "Pullover", "Sandal", "Sneaker")
EXAMPLES, QUERIES = 5, 6


def main() -> None:
    data = load_fashion_mnist()
    images, labels = data.test.sample(500, torch.Generator().manual_seed(0))
    for kind, garment in enumerate(GARMENTS):
        examples = [Path("labelled", garment.lower(), f"{number}.png") for number in range(EXAMPLES)]
        queries = [Path("unlabelled", f"{kind + len(GARMENTS) * row:02}.png") for row in range(QUERIES)]
        for path, image in zip(
            examples + queries, images[labels == data.classes.index(garment)], strict=False
        ):
            path.parent.mkdir(parents=True, exist_ok=True)
            save_image((image + 1) / 2, path)


if __name__ == "__main__":
    main()
