"""Layers that turn strings into indices. That part of their work runs on the host, before the step."""

from mirrored.layers.text.hashing import Hashing
from mirrored.layers.text.lookup import StringLookup
from mirrored.layers.text.vectorization import TextVectorization

__all__ = ["Hashing", "StringLookup", "TextVectorization"]
