"""Looking at values inside a compiled step."""

from typing import Any

import numpy as np

from mirrored.graph.host import PRINT
from mirrored.graph.trace import current_trace, emit
from mirrored.ops.core import to_tensor

__all__ = ["print"]


def print(format: str, *tensors: Any) -> None:
    """Print `format.format(*values)` each time that the step runs, and each time round a loop in it.

    The values are NumPy arrays or numbers, of the whole batch. The step waits for the host, so it runs more slowly.

        mirrored.debug.print("largest activation: {:.3f}", ops.max(x))
    """
    if not isinstance(format, str):
        raise TypeError(f"debug.print needs a format string first, such as 'x: {{}}', but got {format!r}.")
    operands, trace = list(map(to_tensor, tensors)), current_trace()
    try:  # now, so that a bad format cannot cut a step short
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
