"""What lets an op take the symbolic tensors of the functional API, which is defined far above it."""

from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec, TypeVar

from mirrored import tree

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

# Model files name ops by these keys, so they must never change.
OPERATIONS: dict[str, Callable[..., Any]] = {}


def operation(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Register an op. A call with a symbolic argument goes to that argument's `__symbolic_call__`."""

    @wraps(function)
    def op(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        for leaf in tree.flatten([args, kwargs]):
            if hasattr(leaf, "__symbolic_call__"):
                return leaf.__symbolic_call__(op, args, kwargs)
        return function(*args, **kwargs)

    OPERATIONS[function.__name__] = op
    return op
