"""Exporting a model to ONNX, from the graph that tracing it gives.

A trace has fixed sizes, and an exported model should take any. So the model is traced at many sizes (`sampling`), and
the graphs must agree in all but numbers (`alignment`). Each number that differs becomes a formula in the sizes of
earlier tensors (`formulas`), which the exported model evaluates as it runs (`builder`, `constants`).
"""

import importlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from mirrored.exporting.signature import inputs_of
from mirrored.layers.context import current_layer_name
from mirrored.saving import atomic
from mirrored.saving.persistence import group_of

__all__ = ["export_model"]


def export_model(
    model: Any,
    filepath: str | os.PathLike[str],
    format: str = "onnx",
    verbose: bool | None = None,
    input_signature: Any = None,
    opset_version: int | None = None,
    current_layer: Callable[[], str] = current_layer_name,
) -> None:
    """Implement `Model.export`, for our models and for Keras's on our back end.

    `current_layer()` returns the name of the layer that is being traced, for error messages.
    """
    if format != "onnx":
        raise ValueError(f'`format` must be "onnx", but got {format!r}. Other runtimes convert from that.')
    try:
        importlib.import_module("onnx")
    except ImportError as error:
        raise ImportError('Exporting needs the package `onnx`: pip install "mirrored[onnx]".') from error
    from mirrored.exporting.conversion import to_onnx

    path = Path(filepath)
    with (group := group_of(model)).chief_first("write", path):
        if not group.is_chief:
            return
        with atomic.replacing(path) as temporary:
            try:
                inputs = inputs_of(model, input_signature)
                content = to_onnx(model, inputs, opset_version, current_layer)
            except ValueError as error:
                raise ValueError(f"Cannot export model {model.name!r}: {error}") from error
            temporary.write_bytes(content)
        if verbose is None or verbose:
            print(f"Exported {model.name!r} to {path}.")
