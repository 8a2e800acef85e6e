"""The layers, under Keras's names."""

from typing import Any

from mirrored import serialization
from mirrored.layers.attention import MultiHeadAttention
from mirrored.layers.convolution import Conv1D, Conv1DTranspose, Conv2D, Conv2DTranspose
from mirrored.layers.dense import Dense, Embedding
from mirrored.layers.depthwise import DepthwiseConv1D, DepthwiseConv2D, SeparableConv1D, SeparableConv2D
from mirrored.layers.elementwise import ELU, Activation, Dropout, LeakyReLU, PReLU, ReLU, Rescaling, Softmax
from mirrored.layers.input_spec import InputSpec
from mirrored.layers.inputs import Input, InputLayer
from mirrored.layers.layer import Layer
from mirrored.layers.layer import catalog as _catalog
from mirrored.layers.merging import Add, Average, Concatenate, Maximum, Minimum, Multiply, Subtract
from mirrored.layers.normalization import BatchNormalization, LayerNormalization
from mirrored.layers.pooling import (
    AveragePooling1D,
    AveragePooling2D,
    GlobalAveragePooling1D,
    GlobalAveragePooling2D,
    GlobalMaxPooling1D,
    GlobalMaxPooling2D,
    MaxPooling1D,
    MaxPooling2D,
)
from mirrored.layers.preprocessing import Normalization
from mirrored.layers.resampling import Cropping1D, Cropping2D, UpSampling1D, UpSampling2D, ZeroPadding1D, ZeroPadding2D
from mirrored.layers.reshaping import Flatten, Permute, RepeatVector, Reshape

__all__ = [
    "ELU", "Activation", "Add", "Average", "AveragePooling1D", "AveragePooling2D", "AvgPool1D", "AvgPool2D",
    "BatchNormalization", "Concatenate", "Conv1D", "Conv1DTranspose", "Conv2D", "Conv2DTranspose", "Cropping1D",
    "Cropping2D", "Dense", "DepthwiseConv1D", "DepthwiseConv2D", "Dropout", "Embedding", "Flatten",
    "GlobalAveragePooling1D", "GlobalAveragePooling2D", "GlobalAvgPool1D", "GlobalAvgPool2D", "GlobalMaxPool1D",
    "GlobalMaxPool2D", "GlobalMaxPooling1D", "GlobalMaxPooling2D", "Input", "InputLayer", "InputSpec", "Layer",
    "LayerNormalization", "LeakyReLU", "MaxPool1D", "MaxPool2D", "MaxPooling1D", "MaxPooling2D", "Maximum",
    "Minimum", "MultiHeadAttention", "Multiply", "Normalization", "PReLU", "Permute", "ReLU", "RepeatVector",
    "Rescaling", "Reshape", "SeparableConv1D", "SeparableConv2D", "Softmax", "Subtract", "UpSampling1D",
    "UpSampling2D", "ZeroPadding1D", "ZeroPadding2D", "deserialize", "serialize",
]  # fmt: skip

AvgPool1D = AveragePooling1D
AvgPool2D = AveragePooling2D
MaxPool1D = MaxPooling1D
MaxPool2D = MaxPooling2D
GlobalAvgPool1D = GlobalAveragePooling1D
GlobalAvgPool2D = GlobalAveragePooling2D
GlobalMaxPool1D = GlobalMaxPooling1D
GlobalMaxPool2D = GlobalMaxPooling2D


def serialize(layer: Layer) -> dict[str, Any]:
    """A layer's class name and config, ready for JSON."""
    return serialization.serialize(layer)


def deserialize(config: dict[str, Any], custom_objects: dict[str, Any] | None = None) -> Layer:
    """A new layer, with new weights, from what `serialize` gave."""
    with serialization.custom_object_scope(custom_objects):
        return _catalog.get(config)
