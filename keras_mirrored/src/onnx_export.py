"""`Model.export`, which is patched in because Keras has no hook for it.

This module must not be named `export`: Keras would take that to mean that the back end supports SavedModel.
"""

import os
from typing import Any

from keras.src.backend.common.name_scope import current_path

from mirrored.exporting import export_model


def export(
    self: Any,
    filepath: str | os.PathLike[str],
    format: str = "onnx",
    verbose: bool | None = None,
    input_signature: Any = None,
    opset_version: int | None = None,
) -> None:
    """Write the model's inference pass to an ONNX file, as `mirrored.Model.export` does."""
    export_model(self, filepath, format, verbose, input_signature, opset_version, current_layer=current_path)
