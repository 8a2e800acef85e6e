"""Keeping a lookup's gradient row-sparse: as the rows that the batch touched, and a map from the table's rows to those.

The first of the rows is zeros, and stands for every row that was not touched. Checks look only at the rows. Fused
kernels, such as an optimizer's update, read them through the map, and so compute what they would from a dense table.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from mirrored.compiler.graph import Graph
from mirrored.compiler.primitives import FUSED
from mirrored.compiler.program import Buffer, Instruction, Program, Slot, aligned
from mirrored.graph import dtypes
from mirrored.graph.elementwise import CAST
from mirrored.graph.indexing import SCATTER_ADD
from mirrored.graph.primitive import Kind, Primitive, Spec
from mirrored.graph.reductions import ALL_FINITE, MAX_ABS
from mirrored.graph.shapes import RESHAPE
from mirrored.graph.tensor import Array, Node, Tensor

SPARSE_SLOT = "sparse"  # the kind of slot for the dense table that a row-sparse one stands for. It has no memory.
_CHECKS = (ALL_FINITE.name, MAX_ABS.name)
_Place = tuple[int, Slot]


def _sum_rows_specs(rows: Tensor | Buffer, *indices: Tensor, size: int) -> list[Spec]:
    return [((1 + rows.shape[1], rows.shape[2]), dtypes.accumulator(rows.dtype)), ((size,), "int32")]


def _sum_rows(rows: Array, indices: Array, size: int) -> tuple[Array, Array]:
    """The NumPy rule of "sum_rows". Each sum goes in the row of the last lookup that has its index."""
    named, row_map = np.clip(indices[0], 0, size - 1), np.zeros(size, np.int32)
    np.maximum.at(row_map, named, np.arange(1, 1 + len(named)))
    sums = np.zeros((1 + len(named), rows.shape[2]), rows.dtype)
    np.add.at(sums, row_map[named], rows[0])
    return sums, row_map


# Only programs have these. The first is a "scatter_add" into one table, with a row-sparse result.
SUM_ROWS = Primitive("sum_rows", Kind.KERNEL, _sum_rows_specs, _sum_rows)
# A fused kernel with row-sparse operands: see `as_if_dense`.
SPARSE_FUSED = Primitive("sparse_fused", Kind.LIGHT, FUSED.infer)


class SparseTable(NamedTuple):
    rows: Buffer
    row_map: Buffer


def scatter_halves(graph: Graph) -> Graph:
    """Add up 16-bit rows without first widening them. The sums are wide anyway, and half as many bytes travel."""
    if not graph.has(SCATTER_ADD):
        return graph
    makers, nodes = graph.producers(), []
    for node in graph.nodes:
        if node.op is SCATTER_ADD and (halves := _before_widening(node.inputs[0], makers)) is not None:
            nodes.append(Node.of(RESHAPE, [halves], shape=node.inputs[0].shape))
            node = Node(SCATTER_ADD, (nodes[-1].output, node.inputs[1]), node.outputs, node.attrs)
        nodes.append(node)
    return graph.with_nodes(nodes)


def _before_widening(x: Tensor, makers: dict[Tensor, Node]) -> Tensor | None:
    node = makers.get(x)
    while node and node.op is RESHAPE:
        node = makers.get(node.inputs[0])
    widens = node and node.op is CAST and node.inputs[0].dtype in dtypes.HALF_PRECISION and x.dtype == "float32"
    return node.inputs[0] if node and widens else None


def keep_rows_sparse(program: Program) -> Program:
    """Make each "scatter_add" row-sparse if that is smaller, unless something needs its result dense."""
    tables = {_place(i.outputs[0]): (i, table) for i in program.instructions if (table := _sparse_result(i))}
    if not tables:
        return program
    users = defaultdict(list)
    for instruction in program.instructions:
        for place in tables.keys() & map(_place, (*instruction.inputs, *instruction.outputs)):
            users[place].append(instruction)
    sparse = {
        place: table
        for place, (scatter, table) in tables.items()
        if all(user is scatter or _can_read_sparse(user, scatter.outputs[0]) for user in users[place])
    }
    changed = {user for place in sparse for user in users[place]}
    return replace(program, instructions=[_rewritten(i, sparse) if i in changed else i for i in program.instructions])


def as_if_dense(instruction: Instruction) -> Instruction:
    """The "fused" instruction that a "sparse_fused" one stands for. Its "tables" hold the sparse operands.

    The inputs of a "sparse_fused" are the dense operands, and then the rows and the map of each sparse one. Its
    attribute "views" has the sparse operands, with their numbers.
    """
    attrs = dict(instruction.attrs)
    views = attrs.pop("views")
    start = len(instruction.inputs) - 2 * len(views)
    operands, tables = list(instruction.inputs[:start]), {}
    for at, (number, view) in zip(range(start, len(instruction.inputs), 2), views, strict=True):
        operands.insert(number, view)
        tables[view] = SparseTable(*instruction.inputs[at : at + 2])
    return replace(instruction, op=FUSED.name, inputs=tuple(operands), attrs=attrs | {"tables": tables})


def _place(buffer: Buffer) -> _Place:
    return buffer.replica, buffer.slot


def _sparse_result(instruction: Instruction) -> SparseTable | None:
    """The sparse form of a "scatter_add" result, if it is smaller. Its two parts share the dense result's slot."""
    if instruction.op != SCATTER_ADD.name or instruction.inputs[0].shape[0] > 1:
        return None
    dense = instruction.outputs[0]
    rows, row_map = _sum_rows_specs(instruction.inputs[0], size=dense.shape[1])
    first = Buffer.dense(*_place(dense), *rows)
    table = SparseTable(first, Buffer.dense(*_place(dense), *row_map, aligned(first.nbytes)))
    is_own = dense.slot.kind == "temporary" and not dense.offset
    return table if is_own and table.row_map.span()[1] < dense.nbytes else None


def _can_read_sparse(instruction: Instruction, table: Buffer) -> bool:
    def in_table(buffers: Iterable[Buffer]) -> list[Buffer]:
        return [buffer for buffer in buffers if _place(buffer) == _place(table)]

    views = in_table(instruction.inputs)
    if in_table(instruction.outputs) or not all(x.is_at(Buffer.dense(*_place(x), x.shape, x.dtype)) for x in views):
        return False
    return instruction.op == FUSED.name or (instruction.op in _CHECKS and all(x.size == table.size for x in views))


def _rewritten(instruction: Instruction, sparse: dict[_Place, SparseTable]) -> Instruction:
    inputs = instruction.inputs
    if instruction.op == SCATTER_ADD.name:
        return replace(instruction, op=SUM_ROWS.name, outputs=tuple(sparse[_place(instruction.outputs[0])]))
    if instruction.op in _CHECKS:
        return replace(instruction, inputs=tuple(sparse[_place(x)].rows if _place(x) in sparse else x for x in inputs))
    views = [(n, x._replace(slot=Slot(SPARSE_SLOT, n))) for n, x in enumerate(inputs) if _place(x) in sparse]
    dense = [x for x in inputs if _place(x) not in sparse]
    parts = [part for number, _ in views for part in sparse[_place(inputs[number])]]
    attrs = instruction.attrs | {"views": views}
    return replace(instruction, op=SPARSE_FUSED.name, inputs=(*dense, *parts), attrs=attrs)
