"""What progress bars share: writing lines, and formatting logs."""

import os
from collections.abc import Mapping
from typing import Any, TextIO

import numpy as np

from mirrored.presentation import NOTEBOOK_WIDTH, is_notebook

LOG_FILE_INTERVAL = 30.0  # seconds between lines where none can be redrawn

_is_interactive = True


def disable_interactive_logging() -> None:
    """Print progress as plain lines, as for a log file, even in a terminal or a notebook."""
    global _is_interactive
    _is_interactive = False


def enable_interactive_logging() -> None:
    """Redraw progress bars in place in a terminal or a notebook, which is the default."""
    global _is_interactive
    _is_interactive = True


def is_interactive_logging_enabled() -> bool:
    """False after `disable_interactive_logging`."""
    return _is_interactive


def live_width(stream: TextIO) -> int:
    """The width available for a line that is redrawn in place, or 0 in a log file or a pipe."""
    if not _is_interactive:
        return 0
    if is_notebook(stream):
        return NOTEBOOK_WIDTH
    try:
        return (os.get_terminal_size(stream.fileno()).columns or 80) - 1 if stream.isatty() else 0
    except (AttributeError, OSError, ValueError):
        return 0


def write(text: str) -> None:
    print(text, end="", flush=True)


def format_time(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds * 1000:.0f}ms"
    return f"{seconds:.1f}s" if seconds < 60 else f"{int(seconds // 60)}m{int(seconds % 60):02}s"


def format_logs(logs: Mapping[str, Any] | None) -> str:
    return "" if logs is None else "".join(f" - {name}: {_format_value(logs[name])}" for name in logs)


def _format_value(value: Any) -> str:
    array = np.asarray(value)
    if array.dtype.kind != "f" or not array.size:
        return str(value)
    number = float(array.mean())
    return f"{number:.4f}" if number == 0 or 1e-3 <= abs(number) < 1e6 else f"{number:.4e}"
