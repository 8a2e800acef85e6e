"""The passes, in order: `optimize` a traced graph, `lay_out` its program, and `finish` that for a back end."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from mirrored.compiler.accumulation import accumulate_early
from mirrored.compiler.buckets import bucket
from mirrored.compiler.checked_updates import reduce_checked_updates
from mirrored.compiler.chunked_logits import chunk_logits
from mirrored.compiler.common_shapes import unify_shapes
from mirrored.compiler.compression import compress_gradients
from mirrored.compiler.contiguity import make_contiguous
from mirrored.compiler.control.bodies import at_every_depth
from mirrored.compiler.control.linearizing import linearize
from mirrored.compiler.control.optimize import optimize_control_flow
from mirrored.compiler.costs import Costs
from mirrored.compiler.decomposition import decompose
from mirrored.compiler.epilogues import fuse_epilogues
from mirrored.compiler.exchange.workers import give_way
from mirrored.compiler.finiteness import cheapen_checks
from mirrored.compiler.fuse import fuse
from mirrored.compiler.garbage import without_collecting
from mirrored.compiler.gathering import worth_gathering
from mirrored.compiler.graph import Graph
from mirrored.compiler.layouts import even_parts, weighted_parts
from mirrored.compiler.lower import lower
from mirrored.compiler.memory import plan_memory
from mirrored.compiler.overlap import overlap
from mirrored.compiler.padding import pad_products
from mirrored.compiler.partition import partition
from mirrored.compiler.policy import FASTEST, MemoryPolicy
from mirrored.compiler.pooled_work import work_on_pooled_images
from mirrored.compiler.program import Program
from mirrored.compiler.recompute import recompute_activations
from mirrored.compiler.recurrences import prepare_recurrences
from mirrored.compiler.schedule import add_waits, in_order_of_time
from mirrored.compiler.sharded_tables import look_up_in_shards
from mirrored.compiler.sharding import shard_all_updates, shard_updates, with_sharded_state
from mirrored.compiler.simplify import keep_half_copies, simplify
from mirrored.compiler.sparse_rows import keep_rows_sparse, scatter_halves
from mirrored.compiler.staged_sums import stage_sums
from mirrored.compiler.tied_weights import distant_sums
from mirrored.compiler.transposes import sink_transposes
from mirrored.compiler.weight_gathers import gather_weights
from mirrored.devices.device import CPU, Placement
from mirrored.devices.interconnect import Topology
from mirrored.graph.tensor import Node

# Each is called after every pass, with the graph and the name of the pass. The tests add the verifier.
observers: list[Callable[[Graph, str], None]] = []


def shard_rows(batch: int, replicas: int, shares: Sequence[float] = ()) -> tuple[range, ...]:
    """Each replica's rows. A batch of one row goes to them all, since its axis cannot be told from a broadcast."""
    if batch == 1:
        return (range(batch),) * replicas
    return weighted_parts(batch, shares) if shares else even_parts(batch, replicas)


@without_collecting()
def optimize(
    graph: Graph,
    batch: int,
    topology: Topology,
    placement: Placement,
    has_kernel: Callable[[Node], bool],
    policy: MemoryPolicy = FASTEST,
) -> Graph:
    """Run the passes up to fusion, after which each node is one kernel or one collective."""
    shards = shard_rows(batch, len(topology.names), topology._shares)
    is_split = len(shards) > 1 and batch > 1
    if topology._spans_processes and not (is_split or topology._speeds.alike):
        has_kernel = _never  # the workers pass on each library call's result, so they must all have the same calls
    # A recurrence that is a scan on only some workers could change the order in which those exchange their gradients.
    keeps_recurrence = _never if topology._spans_processes and not topology._speeds.alike else has_kernel
    graph = _run(optimize_control_flow, prepare_recurrences(graph, keeps_recurrence, len(shards)))
    graph = _run_in_bodies_too(decompose, graph, has_kernel, is_split)
    for rewrite in (simplify, sink_transposes, work_on_pooled_images):
        graph = _run_in_bodies_too(rewrite, graph)
    graph = _run(keep_half_copies, _run(scatter_halves, graph))
    if policy.shards_state:
        graph = with_sharded_state(graph, len(shards), policy.local_sums)
    if is_split:
        graph = _distribute(graph, shards, topology, placement.gradient_dtype, policy)
    if policy.shards_state:
        graph = _run(look_up_in_shards, graph, shards, graph.sharded_state)
    if policy.recomputation:
        graph = _run(recompute_activations, graph, policy.recomputation)
    if policy.chunks_logits:
        graph = _run(chunk_logits, graph, len(shards))
    if policy.shards_state:
        graph = _run(gather_weights, _run(shard_all_updates, graph))
    elif is_split and not topology._spans_processes:
        graph = _run(shard_updates, graph, shards, Costs(topology))
    graph = _run_in_bodies_too(cheapen_checks, graph, policy != FASTEST)
    graph = _run(reduce_checked_updates, graph, policy != FASTEST)
    graph = _run_in_bodies_too(fuse_epilogues, graph)
    if is_for_gpus := topology.names[0] != CPU.name:
        graph = _run_in_bodies_too(pad_products, graph, Costs(topology).processor, len(shards))
    for rewrite in (unify_shapes, stage_sums, make_contiguous):
        graph = _run_in_bodies_too(rewrite, graph)
    return _run_in_bodies_too(fuse, graph, is_for_gpus)


@without_collecting()
def lay_out(
    graph: Graph, batch: int, topology: Topology, placement: Placement, policy: MemoryPolicy = FASTEST
) -> Program:
    """Run the passes that assign streams, lower to instructions and plan memory.

    The program tells what a step would take, and costs no more to make for a longer loop. To run, it needs `finish`.
    """
    shards = shard_rows(batch, len(topology.names), topology._shares)
    graph = _run_in_bodies_too(bucket, _run(overlap, graph, policy != FASTEST), Costs(topology).bucket_bytes)
    if topology._spans_processes:
        graph = _run(give_way, graph)
    policy = policy._replace(chunks_logits=graph.has_chunks)
    program = replace(lower(graph, shards, topology, placement.all_reduce), policy=policy)
    return plan_memory(keep_rows_sparse(program) if topology.names[0] != CPU.name else program)


@without_collecting()
def finish(program: Program, topology: Topology) -> Program:
    """The program as a back end runs it: with plain instructions only, and the waits between its streams."""
    return linearize(program, partial(_schedule, topology=topology))


def _never(node: Node) -> bool:
    return False


def _schedule(program: Program, topology: Topology) -> Program:
    program = add_waits(program)
    return in_order_of_time(program, topology) if any(program.host_bytes) else program


def _distribute(
    whole: Graph, shards: tuple[range, ...], topology: Topology, gradient_dtype: str | None, policy: MemoryPolicy
) -> Graph:
    """Partition the graph, and choose how its gradients are exchanged."""
    # Short of sharding, a worker holds whole weights, so that reading or saving them waits for no other.
    may_spread_state = not topology._spans_processes
    whole = _run(accumulate_early, whole)
    spread = partial(_run, partition, whole, shards, topology._spans_processes)
    graph, costs = spread(), Costs(topology)
    if distant := distant_sums(graph) if policy.recomputation else set():  # that is, if sharding alone is not enough
        graph = spread(distant)
    if gathered := worth_gathering(graph, costs, may_spread_state, bool(gradient_dtype)):
        graph = spread(distant | gathered)
    return _run(compress_gradients, graph, gradient_dtype) if gradient_dtype else graph


def _run_in_bodies_too(rewrite: Callable[..., Graph], graph: Graph, *arguments: Any) -> Graph:
    return _observed(at_every_depth(rewrite, graph, *arguments), rewrite.__name__)


def _run(rewrite: Callable[..., Graph], graph: Graph, *arguments: Any) -> Graph:
    return _observed(rewrite(graph, *arguments), rewrite.__name__)


def _observed(graph: Graph, stage: str) -> Graph:
    for observer in observers:
        observer(graph, stage)
    return graph
