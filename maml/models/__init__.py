"""The networks of the MAML and WGAN-GP papers, as ordinary modules made of stock layers.

Each module stands alone. Read `conv4` for meta-learning, and `gan_parts` before the GANs.
"""

from maml.models.conv4 import Conv4
from maml.models.gan_dcgan import DCGANCritic, DCGANGenerator
from maml.models.gan_mlp import MLPCritic, MLPGenerator
from maml.models.gan_resnet import ResNetCritic, ResNetGenerator
from maml.models.lstm import LSTM
from maml.models.mlp import MLP
from maml.models.resnet12 import ResNet12

__all__ = [
    "LSTM",
    "MLP",
    "Conv4",
    "DCGANCritic",
    "DCGANGenerator",
    "MLPCritic",
    "MLPGenerator",
    "ResNet12",
    "ResNetCritic",
    "ResNetGenerator",
]
