"""Finding the shapes and dtypes of a function's results, with the shape inference that our own layers use."""

from collections.abc import Callable
from typing import Any

from keras.src import tree
from keras.src.backend.common import KerasTensor, StatelessScope, SymbolicScope

from mirrored.graph.trace import ScratchTrace
from mirrored.layers import symbolic
from mirrored.layers.probing import probe
from mirrored.variables import Variable


def compute_output_spec(fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Infer the shapes and dtypes of `fn`'s results. An axis whose size depends on a None is None."""
    leaves, latest = tree.flatten((args, kwargs)), None

    def run(*tensors: Any) -> list[Any]:
        """`fn` on flat lists, since Keras's nests are not ours."""
        nonlocal latest
        given = iter(tensors)
        positional, named = tree.map_structure(lambda x: next(given) if _is_symbolic(x) else x, (args, kwargs))
        with StatelessScope():  # so that one trial does not see what another assigned
            latest = fn(*positional, **named)
            return [y.value if isinstance(y, Variable) else y for y in tree.flatten(latest)]

    inputs = tuple(symbolic.KerasTensor(x.shape, x.dtype) for x in leaves if _is_symbolic(x))
    with StatelessScope(), SymbolicScope():
        # A ScratchTrace, since a layer that is built in a step passes that step's tensors.
        outputs = probe(run, inputs, {}, [x for x in leaves if isinstance(x, int)], trace_class=ScratchTrace)
    specs = [KerasTensor(y.shape, y.dtype) if isinstance(y, symbolic.KerasTensor) else y for y in outputs]
    return tree.pack_sequence_as(latest, specs)


def _is_symbolic(x: Any) -> bool:
    return isinstance(x, KerasTensor)
