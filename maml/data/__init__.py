"""Sources of few-shot tasks and the episodes that they give, and sources of samples for a GAN."""

from maml.data.cifar10 import load_cifar10
from maml.data.dataset_tasks import tasks_from_dataset
from maml.data.episodes import Episodes, TaskSampler, TaskSet
from maml.data.fashion_mnist import load_fashion_mnist
from maml.data.few_shot_sets import load_cifar_fs, load_mini_imagenet
from maml.data.glyphs import load_glyphs
from maml.data.image_folder import load_image_folder
from maml.data.images import ImageFormat
from maml.data.labelled_images import load_folder
from maml.data.omniglot import load_omniglot, load_omniglot_images
from maml.data.samples import Sampler, SampleSet, from_dataset
from maml.data.sinusoid import load_sinusoid
from maml.data.toy import load_toy

__all__ = [
    "Episodes",
    "ImageFormat",
    "SampleSet",
    "Sampler",
    "TaskSampler",
    "TaskSet",
    "from_dataset",
    "load_cifar10",
    "load_cifar_fs",
    "load_fashion_mnist",
    "load_folder",
    "load_glyphs",
    "load_image_folder",
    "load_mini_imagenet",
    "load_omniglot",
    "load_omniglot_images",
    "load_sinusoid",
    "load_toy",
    "tasks_from_dataset",
]
