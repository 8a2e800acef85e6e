"""Looking at values inside a compiled step."""

from typing import Any

import numpy as np

from mirrored.graph.host import PRINT
from mirrored.graph.trace import current_trace, emit
from mirrored.ops.core import to_tensor

__all__ = ["print"]


def print(format: str, *tensors: Any) -> None:
    """Print `format.format(*values)` each time that a compiled step runs, and in each iteration of a loop in it.

    Python's own `print` would run only while the step is traced. The values are NumPy arrays or numbers, and cover the
    whole batch. The step has to wait for the host, so it runs more slowly.

    ```pycon
    >>> @mirrored.function
    ... def double(x):
    ...     mirrored.debug.print("largest input: {:.1f}", ops.max(x))
    ...     return 2 * x
    >>> y = np.asarray(double(np.array([1.0, 3.0], "float32")))
    largest input: 3.0

    ```
    """
    if not isinstance(format, str):
        raise TypeError(f"debug.print needs a format string first, such as 'x: {{}}', but got {format!r}.")
    operands, trace = list(map(to_tensor, tensors)), current_trace()
    try:  # check the format while tracing, so that it cannot fail in the middle of a step
        format.format(
            *(
                np.broadcast_to(np.zeros((), "float32" if "float" in x.dtype else x.dtype), x.shape)[()]
                for x in operands
            )
        )
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        raise ValueError(
            f"debug.print cannot apply {format!r} to shapes {[x.shape for x in operands]}: {error}"
        ) from None
    if trace is None:
        emit(PRINT, operands, template=format)
    else:
        trace.checks.append((trace.record(PRINT, operands, template=format).output, ""))
