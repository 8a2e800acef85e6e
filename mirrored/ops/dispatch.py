"""The registry of ops, and the dispatch that lets them take symbolic tensors without importing the layers."""

from collections.abc import Callable
from contextvars import ContextVar
from functools import wraps
from typing import Any, ParamSpec, TypeVar

from mirrored import tree

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

# Model files name ops by these keys, so they must never change.
OPERATIONS: dict[str, Callable[..., Any]] = {}
# While a model is exported: what to call in place of some ops. Each is first given the op's own definition.
substitutes: ContextVar[dict[Any, Callable[..., Any]] | None] = ContextVar("substitutes", default=None)


def operation(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Register an op. A call with a symbolic argument goes to that argument's `__symbolic_call__`."""

    @wraps(function)
    def op(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        for leaf in tree.flatten([args, kwargs]):
            if hasattr(leaf, "__symbolic_call__"):
                return leaf.__symbolic_call__(op, args, kwargs)
        substitute = (table := substitutes.get()) and table.get(op)
        return substitute(function, *args, **kwargs) if substitute else function(*args, **kwargs)

    OPERATIONS[function.__name__] = op
    return op
