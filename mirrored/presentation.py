"""What the printed tables, progress displays and plots have in common."""

from collections.abc import Callable, Sequence
from typing import Any

NOTEBOOK_WIDTH = 120  # a notebook does not report its width


def format_table(rows: Sequence[Sequence[str]], justify: Callable[[str, int], str] = str.ljust) -> str:
    """The rows as lines of text, with their cells aligned in columns."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(justify, row, widths)).rstrip() for row in rows)


def is_notebook(stream: object) -> bool:
    """Whether an output stream writes to a Jupyter cell."""
    return any(cls.__module__.startswith("ipykernel") for cls in type(stream).__mro__)


def import_pyplot(user: str) -> Any:
    """Import `matplotlib.pyplot`, which is optional. If it is missing, the error says that `user` needs it."""
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError(f"{user} needs matplotlib: pip install matplotlib") from error
    return pyplot
