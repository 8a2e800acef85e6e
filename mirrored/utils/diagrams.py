"""Pictures of models, which Graphviz draws."""

import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from mirrored.cluster.joining import joined
from mirrored.models import Model
from mirrored.saving.atomic import replacing
from mirrored.utils.dot import model_to_dot

_FORMATS = ("png", "svg", "pdf", "jpg", "jpeg", "gif", "eps", "ps", "dot")


def plot_model(
    model: Model,
    to_file: str | os.PathLike[str] | None = "model.png",
    show_shapes: bool = False,
    show_dtype: bool = False,
    show_layer_names: bool = False,
    rankdir: str = "TB",
    expand_nested: bool = False,
    dpi: int = 200,
    show_layer_activations: bool = False,
    show_trainable: bool = False,
    splines: str = "ortho",
) -> Any:
    """Draw a model's layers and their connections. This needs the extra `plot`, and Graphviz.

    - `to_file`: the file to write, whose suffix chooses the format, such as `.png` or `.svg`. None writes no file.
    - `show_shapes`, `show_dtype`, `show_layer_names`, `show_layer_activations`, `show_trainable`: what each layer's box
      lists.
    - `rankdir`: "TB" for top to bottom, or "LR" for left to right.
    - `expand_nested`: whether to draw the layers inside nested models.
    - `dpi`: the resolution of a bitmap.
    - `splines`: the style of the edges, such as "ortho" or "curved".

    Under IPython it returns the picture, so that a notebook shows it.
    """
    file_format = Path(to_file or "").suffix[1:].lower() or "png"
    if file_format not in _FORMATS:
        raise ValueError(f"`to_file` must end in one of {', '.join(_FORMATS)}, but got {to_file!r}.")
    shown = show_shapes, show_dtype, show_layer_names
    dot = model_to_dot(
        model, *shown, rankdir, expand_nested, dpi, False, show_layer_activations, show_trainable, splines
    )
    if not joined().is_chief:
        return None
    picture = _render(dot, file_format)
    if to_file:
        with replacing(Path(to_file)) as temporary:
            temporary.write_bytes(picture)
    return _for_notebook(picture, file_format)


def _render(dot: Any, file_format: str) -> bytes:
    """Run Graphviz directly. pydot's `create` would report a failure only by printing it and failing an assertion."""
    if file_format not in ("png", "jpg", "jpeg", "gif"):
        dot.set("dpi", 72)  # Graphviz crops a vector picture at any other
    try:
        done = subprocess.run(["dot", f"-T{file_format}"], input=dot.to_string().encode(), capture_output=True)
    except FileNotFoundError as error:
        raise ImportError(
            "`plot_model` needs Graphviz's program `dot`: `apt install graphviz`, `brew install graphviz` or "
            "`conda install graphviz`. Without it, `model.summary()` lists the layers."
        ) from error
    if done.returncode:
        raise RuntimeError(f"Graphviz could not draw the model: {done.stderr.decode(errors='replace').strip()}")
    return done.stdout


def _for_notebook(picture: bytes, file_format: str) -> Any:
    if "IPython" not in sys.modules or file_format not in ("png", "jpg", "jpeg", "gif", "svg"):
        return None
    from IPython import display

    return display.SVG(picture) if file_format == "svg" else display.Image(picture)
