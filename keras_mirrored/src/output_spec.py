"""Finding the shapes and dtypes of a function's results, by tracing it."""

from collections.abc import Callable
from typing import Any

from keras.src import tree
from keras.src.backend.common import KerasTensor, StatelessScope, SymbolicScope

from mirrored import ops
from mirrored.graph.tensor import NoValueError, Shape, Tensor
from mirrored.graph.trace import Trace, current_trace, tracing
from mirrored.variables import Variable

# The sizes tried for None. They have many factors, for reshapes. The first two are far apart, so that strides and
# `min` cannot make them equal. The others are for functions that accept only a range of sizes.
_TRIAL_SIZES = (672, 12, 96, 48)


def compute_output_spec(fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Infer the shapes and dtypes of `fn`'s results.

    Traces have static shapes, so each None is traced as two sizes. An axis that differs between the results is None.
    """
    with StatelessScope(), SymbolicScope():
        leaves = tree.flatten((args, kwargs))
        if not any(isinstance(leaf, KerasTensor) and None in leaf.shape for leaf in leaves):
            return tree.map_structure(_spec, _traced(fn, args, kwargs, 0))
        results, errors = [], []
        for size in _TRIAL_SIZES:
            try:
                results.append(_traced(fn, args, kwargs, size))
            except (ValueError, IndexError) as error:
                errors.append(error)
            if len(results) == 2:
                return tree.map_structure(_spec, *results)
        errors[-1].add_note(f"Each size that is None was tried as {', '.join(map(str, _TRIAL_SIZES))}.")
        raise errors[-1]


def _traced(fn: Callable[..., Any], args: Any, kwargs: Any, open_size: int) -> Any:
    def call(make: Callable[[Shape, str], Tensor], trace: Trace | None) -> Any:
        def tensor(x: Any) -> Any:
            if isinstance(x, KerasTensor):
                return make(tuple(open_size if size is None else size for size in x.shape), x.dtype)
            return x

        with tracing(trace), StatelessScope():  # so that one trial does not see what another assigned
            return fn(*tree.map_structure(tensor, args), **tree.map_structure(tensor, kwargs))

    trace = Trace(outer=current_trace())  # a layer that is built in a step passes that step's tensors
    try:
        return call(trace.placeholder, trace)
    except NoValueError:  # `fn` reads values, which `run_eagerly` allows, so run it on ones
        if open_size == _TRIAL_SIZES[0]:
            raise ValueError("It would take too long on tensors of this size.") from None
        return call(ops.ones, None)


def _spec(x: Any, *others: Any) -> Any:
    if not isinstance(x, Tensor | Variable):
        return x
    trials = zip(*(y.shape for y in (x, *others)), strict=True)
    return KerasTensor([sizes[0] if len(set(sizes)) == 1 else None for sizes in trials], x.dtype)
