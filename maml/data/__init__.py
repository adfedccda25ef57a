"""Sources of few-shot tasks and the episodes that they give, and sources of samples for a GAN.

Read `sampling.episodes` first. `sets` has the built-in data and `own` reads a user's, both through `io`.
"""

from maml.data.io.images import ImageFormat
from maml.data.own.dataset_tasks import tasks_from_dataset
from maml.data.own.image_folder import load_image_folder
from maml.data.own.labelled_images import load_folder
from maml.data.own.number_tables import load_table
from maml.data.sampling.episodes import Episodes, TaskSampler, TaskSet
from maml.data.sampling.samples import Sampler, SampleSet, from_dataset
from maml.data.sets.cifar10 import load_cifar10
from maml.data.sets.fashion_mnist import load_fashion_mnist
from maml.data.sets.few_shot_sets import load_cifar_fs, load_mini_imagenet
from maml.data.sets.glyphs import load_glyphs
from maml.data.sets.omniglot import load_omniglot, load_omniglot_images
from maml.data.sets.sinusoid import load_sinusoid
from maml.data.sets.toy import load_toy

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
    "load_table",
    "load_toy",
    "tasks_from_dataset",
]
