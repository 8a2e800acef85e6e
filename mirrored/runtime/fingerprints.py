"""Telling whether workers have compiled the same step, without sending it."""

import hashlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from mirrored.compiler.graph import Graph
from mirrored.compiler.program import Program, with_repeats
from mirrored.graph.subgraph import all_nodes
from mirrored.graph.tensor import Tensor


def fingerprint(graph: Graph, program: Program) -> str:
    """A readable hash of the traced `graph` and of the collectives in a worker's `program`."""
    digest = hashlib.blake2b(digest_size=6)
    for part in _parts(graph):
        digest.update(part if isinstance(part, bytes) else repr(part).encode())
    exchanged = [
        (i.op, i.outputs[0].shape, i.outputs[0].dtype)
        for i, _ in with_repeats(program.instructions)
        if i.primitive.is_collective
    ]
    digest.update(repr(exchanged).encode())
    numbers = sum(x.size for x, slot in graph.sources.items() if slot.kind == "state")
    sharded = sum(layout.parts[-1].stop for layout in program.sharded_state.values())
    plan = f", {sharded:,} of them sharded to fit in memory" if sharded else ""
    return f"{len(graph.nodes):,} operations on {numbers:,} stored numbers{plan} (#{digest.hexdigest()})"


def _parts(graph: Graph) -> Iterator[object]:
    numbers: dict[Tensor, int] = {}
    for x, slot in graph.sources.items():
        numbers[x] = len(numbers)
        yield slot, x.shape, x.dtype
    for node in all_nodes(graph.nodes):
        yield from (np.ascontiguousarray(x.data).tobytes() for x in node.inputs if x.data is not None)
        places = [numbers.setdefault(x, len(numbers)) if x.data is None else -1 for x in (*node.inputs, *node.outputs)]
        yield node.op, places, [(y.shape, y.dtype) for y in node.outputs], _plain(list(node.attrs.items()))


def _plain(value: Any) -> Any:
    """An attribute in a form that is the same in every process. An object's repr may hold its address."""
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return str(value) if isinstance(value, int | float | str | range | np.generic | None) else type(value).__name__
