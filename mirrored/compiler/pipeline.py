"""The passes, in order."""

from collections.abc import Callable, Collection

from mirrored.compiler.buckets import bucket
from mirrored.compiler.density import make_dense
from mirrored.compiler.epilogues import fuse_epilogues
from mirrored.compiler.finiteness import cheapen_checks
from mirrored.compiler.fuse import fuse
from mirrored.compiler.graph import Graph
from mirrored.compiler.layouts import even_parts
from mirrored.compiler.lower import lower
from mirrored.compiler.memory import plan_memory
from mirrored.compiler.narrowing import narrow_gradients
from mirrored.compiler.overlap import overlap
from mirrored.compiler.partition import partition
from mirrored.compiler.program import Program
from mirrored.compiler.schedule import add_waits
from mirrored.compiler.simplify import expand, keep_half_copies, simplify
from mirrored.devices.device import Placement
from mirrored.devices.links import Topology
from mirrored.graph.tensor import Node


def shard_rows(batch: int, replicas: int) -> tuple[range, ...]:
    """Each replica's rows. A single row goes to all of them: there, a broadcast looks like the batch axis."""
    return (range(batch),) * replicas if batch == 1 else even_parts(batch, replicas)


def compile_graph(
    graph: Graph,
    batch: int,
    topology: Topology,
    placement: Placement,
    has_kernel: Callable[[Node], bool],
    weights: Collection[int],
) -> Program:
    """For a replica on each device of `topology`. `weights` are the state slots whose gradients were taken."""
    replicas = len(topology.names)
    graph = keep_half_copies(simplify(expand(graph, has_kernel)))
    if replicas > 1 and batch > 1:
        graph = partition(graph, batch)
        if placement.gradient_dtype:
            graph = narrow_gradients(graph, weights, placement.gradient_dtype)
    for rewrite in (cheapen_checks, fuse_epilogues, make_dense, fuse, overlap, bucket):
        graph = rewrite(graph)
    return add_waits(plan_memory(lower(graph, shard_rows(batch, replicas), topology, placement.all_reduce)))
