"""Gradients, inside a traced step or outside any."""

from contextlib import ExitStack, nullcontext
from typing import Any, Self

from mirrored import tree
from mirrored.graph.autodiff import differentiate
from mirrored.graph.control.unrolling import NeedsUnrollingError
from mirrored.graph.elementwise import cast, full
from mirrored.graph.tensor import Node, Tensor, as_tensor
from mirrored.graph.trace import Trace, active_trace, current_trace
from mirrored.runtime.eager import TapeTrace, linked, running
from mirrored.variables import Variable


class GradientTape:
    """Records the ops inside its `with` block, so that `gradient` can differentiate them, as in TensorFlow.

    Every tape is persistent and watches everything, so both arguments are ignored. In a compiled step, gradients that
    are not asked for cost nothing. Outside one, the code runs at once in NumPy: `mirrored.function` makes it fast.

    ```pycon
    >>> w = mirrored.Variable(3.0)
    >>> with mirrored.GradientTape() as tape:
    ...     loss = w * w
    >>> float(tape.gradient(loss, w))
    6.0

    ```
    """

    def __init__(self, persistent: bool = False, watch_accessed_variables: bool = True) -> None:
        self._own = TapeTrace()  # for when no other trace is in force
        self._spans: list[tuple[Trace, slice]] = []
        self._undo: ExitStack | None = None

    def __enter__(self) -> Self:
        if self._undo:
            raise RuntimeError("This GradientTape is recording already. For a second derivative, nest another.")
        self._undo = ExitStack()
        if current_trace() is None:
            self._own.resume()
            self._undo.enter_context(running(self._own))
        self._spans.append((active_trace(), slice(len(active_trace().nodes), None)))
        return self

    def __exit__(self, *exception: object) -> None:
        trace, span = self._spans[-1]
        self._spans[-1] = trace, slice(span.start, len(trace.nodes))
        assert self._undo
        self._undo.close()
        self._undo = None

    def watch(self, tensor: Any) -> None:
        """Make sure that gradients with respect to `tensor` can be taken."""
        trace = current_trace()
        for leaf in tree.flatten(tensor):
            if trace is None or trace.is_eager:
                _check_source(leaf)
            elif isinstance(leaf, Tensor):
                trace.watch(leaf)

    def gradient(self, target: Any, sources: Any, output_gradients: Any = None) -> Any:
        """The gradients of the sum of `target` with respect to `sources`, a nest of variables or tensors.

        The result has the structure of `sources`, with None where `target` does not depend on one. `output_gradients`
        weights the elements of `target` in the sum.
        """
        with nullcontext() if current_trace() else running(TapeTrace()):
            return self._gradient(target, sources, output_gradients)

    def _gradient(self, target: Any, sources: Any, output_gradients: Any) -> Any:
        targets, leaves = [as_tensor(leaf) for leaf in tree.flatten(target)], tree.flatten(sources)
        if self._undo and not all(map(self._spans[-1][0].can_use, targets)):
            raise NeedsUnrollingError(
                "A GradientTape that was opened outside a loop cannot differentiate a value inside it. "
                "Open the tape in the loop's body, or return the value from the loop."
            )
        given = [None] * len(targets) if output_gradients is None else tree.flatten(output_gradients)
        seeds = [
            (y, full(y.shape, 1, y.dtype) if g is None else cast(g, y.dtype))
            for y, g in zip(targets, given, strict=True)
        ]
        active_trace().differentiated.update(leaf.storage for leaf in leaves if isinstance(leaf, Variable))
        nodes: list[Node] = [node for trace, span in self._spans for node in trace.nodes[span]]
        with linked(nodes):
            found = differentiate(nodes, seeds, [value for leaf in leaves for value in self._values(leaf)])

        def total(source: Tensor | Variable) -> Tensor | None:
            parts = [found[value] for value in self._values(source) if value in found]
            return sum(parts[1:], parts[0]) if parts else None

        return tree.map_structure(total, sources)

    def _values(self, source: Tensor | Variable) -> list[Tensor]:
        _check_source(source)
        if isinstance(source, Tensor):
            return [active_trace().watched.get(source, source)]
        return list(dict.fromkeys(x for trace, _ in self._spans for x in trace.versions.get(source.storage, ())))


def _check_source(source: Any) -> None:
    if not isinstance(source, Tensor | Variable):
        raise TypeError(
            f"A gradient is for a tensor or a variable, but got a {type(source).__name__}. "
            "Write `x = ops.convert_to_tensor(x)` before the tape, and use that `x` inside it."
        )
