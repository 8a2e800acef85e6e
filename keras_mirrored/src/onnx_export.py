"""`Model.export`. Keras has no hook for it. A module named `export` here would be taken for SavedModel support."""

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
    """Write what the model computes outside training to an ONNX file, as `mirrored.Model.export` does."""
    export_model(self, filepath, format, verbose, input_signature, opset_version, current_layer=current_path)
