"""Every set of images that a GAN can train on."""

from maml.data.cifar10 import load_cifar10
from maml.data.fashion_mnist import load_fashion_mnist
from maml.data.image_folder import load_image_folder
from maml.data.omniglot import load_omniglot_images

__all__ = ["load_cifar10", "load_fashion_mnist", "load_image_folder", "load_omniglot_images"]
