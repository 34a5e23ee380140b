"""The networks of Grzeszick, Sudholt and Fink, on torchvision's VGG16."""

from .layers import Maxout, SpatialPyramid
from .vgg import DenseVGG16, FullyConvolutionalVGG16, MultilabelVGG16

__all__ = ["DenseVGG16", "FullyConvolutionalVGG16", "Maxout", "MultilabelVGG16", "SpatialPyramid"]
