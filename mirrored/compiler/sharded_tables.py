"""Looking up rows in a table that is kept in shards, without gathering it: only the rows that the batch names travel.

Every replica looks up the whole batch's indices in its own rows, with zeros for those that it lacks, and the results
are summed. The gradient goes the other way: each replica adds up the rows that belong in its own part.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

from mirrored.compiler.graph import Graph
from mirrored.compiler.layouts import Own, Partial, Sharded
from mirrored.compiler.partition import Partitioner
from mirrored.compiler.primitives import PER_REPLICA
from mirrored.graph.elementwise import WHERE
from mirrored.graph.indexing import GATHER, SCATTER_ADD
from mirrored.graph.primitive import PRIMITIVES
from mirrored.graph.shapes import RESHAPE, reshaping
from mirrored.graph.tensor import Node, Tensor, constant

# Adds a node with these operands, layout and attributes, and returns its result.
_Add = Callable[..., Tensor]


def look_up_in_shards(graph: Graph, shards: tuple[range, ...], tables: Mapping[int, Sharded]) -> Graph:
    """Rewrite lookups so that they read only shards. `tables` has those variables' layouts, by number."""
    return _Lookups(replace(graph, sources=dict(graph.sources)), shards, (), False).run_for(tables)


def as_lookups(readers: Iterable[Node], layout: Sharded, consumers: Mapping[Tensor, list[Node]]) -> list[Node] | None:
    """The lookups that these readers of a table lead to, or None if any of them needs the whole table."""
    found, left = [], list(readers)
    while left:
        node = left.pop()
        if node.op is RESHAPE:
            left += consumers[node.output]
        elif node.op is GATHER and _rows_to_look_in(node, layout):
            found.append(node)
        else:
            return None
    return found


def _rows_to_look_in(lookup: Node, layout: Sharded) -> Sharded | None:
    """The table's layout by rows, or None unless it is sharded by rows and far larger than the result."""
    table = lookup.inputs[0]
    return by_rows(layout, table) if 2 * lookup.output.size < table.size else None


def by_rows(layout: Sharded, table: Tensor) -> Sharded | None:
    """The layout of a flat table as one of its rows, for shape (1, rows, width). None if it cuts through a row."""
    width = table.shape[2]
    if len(table) > 1 or not all(part and part.start % width == 0 for part in layout.parts):
        return None
    return Sharded(1, tuple(range(part.start // width, part.stop // width) for part in layout.parts))


def scatter_into_own_rows(node: Node, rows: Sharded, add: _Add) -> Tensor:
    """Each replica's part of the result of a "scatter_add" whose operands are replicated."""
    values, (indices, is_own) = node.inputs[0], _own_indices(node.inputs[1], rows, add)
    return add(
        SCATTER_ADD, [add(WHERE, [is_own, values, constant(0, values.dtype)], Own()), indices], rows, **node.attrs
    )


def _own_indices(indices: Tensor, rows: Sharded, add: _Add) -> tuple[Tensor, Tensor]:
    """The indices within each replica's shard, and whether each is really there. The others are spread evenly."""

    def apply(name: str, *operands: Tensor) -> Tensor:
        return add(PRIMITIVES[name], operands, Own())

    start, count = (
        add(PER_REPLICA, (), Own(), values=values, dtype=indices.dtype)
        for values in ([part.start for part in rows.parts], list(map(len, rows.parts)))
    )
    least, greatest = (constant(n, indices.dtype) for n in (0, rows.parts[-1].stop - 1))
    shifted = apply("subtract", apply("minimum", apply("maximum", indices, least), greatest), start)
    own = apply("mod", shifted, count)
    return own, add(RESHAPE, [apply("equal", own, shifted)], Own(), shape=(*indices.shape, 1))


class _Lookups(Partitioner):
    def run_for(self, tables: Mapping[int, Sharded]) -> Graph:
        makers = self.graph.producers()
        for node in self.graph.nodes:
            source = node.inputs[0] if node.op is GATHER else None
            while source is not None and source in makers and makers[source].op is RESHAPE:
                source = makers[source].inputs[0]
            if source is None or not self.look_up(node, source, tables):
                self.nodes.append(node)
        return self.graph.with_nodes(self.nodes)

    def look_up(self, node: Node, source: Tensor, tables: Mapping[int, Sharded]) -> bool:
        """Rewrite one lookup. Returns False, having done nothing, if it has to read the whole table."""
        table, slot = node.inputs[0], self.graph.sources.get(source)
        layout = tables.get(slot.number) if slot and slot.kind == "state" else None
        if not slot or not layout or not (rows := _rows_to_look_in(node, layout)):
            return False
        flat = Tensor((table.size,), table.dtype)
        self.graph.sources[flat], self.layouts[flat] = slot, layout
        part = self.add(RESHAPE, [flat], rows, shape=table.shape)
        indices, is_own = _own_indices(self.convert(node.inputs[1], None), rows, self.add)
        found = self.add(GATHER, [part, indices], Own())
        total = self.convert(self.add(WHERE, [is_own, found, constant(0, table.dtype)], Partial()), None)
        self.nodes.append(reshaping(self.convert(total, self.layouts.get(node.output)), node.output))
        return True
