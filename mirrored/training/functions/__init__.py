"""Compiling code outside a model's steps: `mirrored.function`, and direct calls of layers and ops."""

from mirrored.graph.trace import defer_with
from mirrored.layers.layer import Layer
from mirrored.runtime.pending import defer
from mirrored.training.functions.layer_calls import call_layer

defer_with(defer)
Layer._call_anywhere = call_layer
