"""An optimizer's update outside any step. As in a compiled step, it is stored whole or not at all."""

from collections.abc import Iterator
from contextlib import contextmanager

from mirrored.graph.reductions import all_finite, raise_if_failed
from mirrored.graph.trace import current_trace
from mirrored.runtime.eager import EagerTrace, TapeTrace, running


def is_outside_step() -> bool:
    """Whether assignments take effect at once, with no step to check them."""
    trace = current_trace()
    return trace is None or trace.is_immediate


@contextmanager
def eager_update(optimizer_name: str) -> Iterator[None]:
    """Run the block in NumPy, and store what it assigned only if its checks pass and every value is finite."""
    with running(trace := EagerTrace()):
        yield
        is_finite = all_finite(list(trace.assigned().values()))
    for worst, message in trace.checks:
        raise_if_failed(float(worst), message)
    if not is_finite:
        raise ValueError(f"Optimizer {optimizer_name!r} would make a variable NaN or infinite, so it has changed none.")
    trace.store()
    if isinstance(tape := current_trace(), TapeTrace):
        tape.resume()
