"""Tensors, the primitives that they are computed by, and tracing and differentiating those."""

# Importing a family registers its primitives, and `methods` gives tensors their operators.
from mirrored.graph import apart, attention, convolution, fourier, host, linalg, methods, pooling, sorting  # noqa: F401
from mirrored.graph.control import recomputation, scan, switch, while_loop  # noqa: F401
