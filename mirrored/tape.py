"""Gradients inside a traced step."""

from typing import Any, Self

from mirrored import tree
from mirrored.graph.autodiff import differentiate
from mirrored.graph.custom import STOP_GRADIENT
from mirrored.graph.elementwise import cast, full
from mirrored.graph.tensor import Tensor, as_tensor
from mirrored.graph.trace import current_trace
from mirrored.variables import Variable


class GradientTape:
    """Records what runs inside its `with` block, as in TensorFlow, within a model's `train_step`.

    Every tape is persistent and watches everything: what is not asked for costs nothing.
    """

    def __init__(self, persistent: bool = False, watch_accessed_variables: bool = True) -> None:
        trace = current_trace()
        if trace is None:
            raise RuntimeError(
                "GradientTape works only in a compiled step. "
                "Put this code in a `mirrored.function`, or in the `train_step` of a Model subclass."
            )
        self._trace = trace
        self._spans: list[slice] = []

    def __enter__(self) -> Self:
        self._spans.append(slice(len(self._trace.nodes), None))
        return self

    def __exit__(self, *exception: object) -> None:
        self._spans[-1] = slice(self._spans[-1].start, len(self._trace.nodes))

    def watch(self, tensor: Any) -> None:
        """Make sure that gradients with respect to `tensor` can be taken."""
        for leaf in tree.flatten(tensor):
            if isinstance(leaf, Tensor) and leaf.data is not None:
                # A known tensor is folded into whatever uses it, so turn it into a traced one.
                node = self._trace.record(STOP_GRADIENT, [Tensor(leaf.shape, leaf.dtype, leaf.data)])
                node.outputs, leaf.data, leaf.origin = (leaf,), None, self._trace.token

    def gradient(self, target: Any, sources: Any, output_gradients: Any = None) -> Any:
        """The gradient of the sum of `target` for each of `sources`, or None where there is no path."""
        targets = [as_tensor(leaf) for leaf in tree.flatten(target)]
        given = [None] * len(targets) if output_gradients is None else tree.flatten(output_gradients)
        seeds = [
            (y, full(y.shape, 1, y.dtype) if g is None else cast(g, y.dtype))
            for y, g in zip(targets, given, strict=True)
        ]
        self._trace.differentiated.update(leaf.storage for leaf in tree.flatten(sources) if isinstance(leaf, Variable))
        nodes = [node for span in self._spans for node in self._trace.nodes[span]]
        found = differentiate(nodes, seeds, [v for leaf in tree.flatten(sources) for v in self._values(leaf)])

        def total(source: Tensor | Variable) -> Tensor | None:
            parts = [found[value] for value in self._values(source) if value in found]
            return sum(parts[1:], parts[0]) if parts else None

        return tree.map_structure(total, sources)

    def _values(self, source: Tensor | Variable) -> list[Tensor]:
        return self._trace.versions.get(source.storage, []) if isinstance(source, Variable) else [source]
