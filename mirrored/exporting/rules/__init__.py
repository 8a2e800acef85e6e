"""How each primitive is written in ONNX.

A rule takes the builder, the node and the names of its operands, and returns the name of its result.
"""

from collections.abc import Callable

from mirrored.exporting.rules import arithmetic, shapes, windows

RULES: dict[str, Callable[..., str]] = arithmetic.RULES | shapes.RULES | windows.RULES
