"""What the rules of this package use to look through a forward pass."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property

from mirrored.graph import dtypes
from mirrored.graph.autodiff import downstream
from mirrored.graph.custom import CUSTOM_GRADIENT, LABEL
from mirrored.graph.elementwise import CAST, DIVIDE, MULTIPLY
from mirrored.graph.primitive import Primitive
from mirrored.graph.shapes import is_barrier
from mirrored.graph.subgraph import consumers_of
from mirrored.graph.tensor import Node, Tensor

# What a rule finds: for tensors of the forward pass, equal ones that it has traced in a better way.
Replacements = dict[Tensor, Tensor]


class Forward:
    """A forward pass to match patterns in. If it is to be differentiated, that is of `targets` for `sources`.

    No pattern reaches through a source, since that would then be left with no gradient.
    """

    def __init__(self, nodes: Sequence[Node], targets: Sequence[Tensor], sources: Iterable[Tensor]) -> None:
        self.nodes, self._targets, self._sources = nodes, targets, set(sources)

    def with_nodes(self, nodes: Sequence[Node]) -> "Forward":
        return Forward(nodes, self._targets, self._sources)

    @cached_property
    def _makers(self) -> dict[Tensor, Node]:
        return {y: node for node in self.nodes for y in node.outputs if not (y in self._sources or is_barrier(node))}

    @cached_property
    def uses(self) -> dict[Tensor, list[Node]]:
        return consumers_of(self.nodes)

    @cached_property
    def varying(self) -> set[Tensor]:
        """The tensors that depend on a source."""
        return downstream(self.nodes, self._sources)

    @cached_property
    def reached(self) -> set[Tensor]:
        """The tensors that backpropagation reaches. It skips the inside of whatever has a custom gradient."""
        reached = set(self._targets)
        for node in reversed(self.nodes):
            if node.op.differentiable and not reached.isdisjoint(node.outputs):
                reached.update(node.inputs[len(node.outputs) if node.op is CUSTOM_GRADIENT else 0 :])
        return reached

    def labels(self, name: str) -> Iterator[Node]:
        return (node for node in self.nodes if node.op is LABEL and node.attrs["name"] == name)

    def maker(self, x: Tensor, *ops: Primitive) -> Node | None:
        """The node that computes `x`, if its primitive is one of `ops`."""
        node = self._makers.get(x)
        return node if node and node.op in ops else None

    def only_use(self, x: Tensor, *ops: Primitive) -> Node | None:
        """The only node that uses `x`, if its primitive is one of `ops`."""
        uses = self.uses[x]
        is_only = x in self._makers and len(uses) == 1 and uses[0].output in self._makers
        return uses[0] if is_only and uses[0].op in ops else None

    def scaling(self, y: Tensor) -> tuple[Tensor, float] | None:
        """If `y` is a tensor times a constant, that tensor and that constant."""
        if (node := self.maker(y, MULTIPLY, DIVIDE)) is None:
            return None
        x, other = node.inputs if node.op is DIVIDE or node.inputs[0].data is None else node.inputs[::-1]
        if not (factor := number(other)) or x.shape != y.shape:
            return None
        return x, factor if node.op is MULTIPLY else 1 / factor

    def unwidened(self, x: Tensor) -> Tensor:
        """The same values, in the narrowest float that they came in."""
        while (node := self.maker(x, CAST)) and is_float_cast(node) and node.inputs[0].nbytes < x.nbytes:
            x = node.inputs[0]
        return x


def number(x: Tensor) -> float | None:
    """The value of a scalar constant, or None for any other tensor."""
    return float(x.item()) if x.data is not None and x.size == 1 else None


def is_float_cast(node: Node) -> bool:
    return node.op is CAST and dtypes.is_float(node.inputs[0].dtype) and dtypes.is_float(node.output.dtype)


def other_operand(node: Node, x: Tensor) -> Tensor:
    return node.inputs[node.inputs[0] is x]
