"""CUDA source for fused kernels. Sizes, strides and literals are arguments, so few kernels are compiled.

A thread fetches for several places `u` before it computes any. `source_writer.py` explains the other names.
"""

from functools import lru_cache

from mirrored.backends.cuda.generated.source_writer import Lines, Signature, SourceWriter
from mirrored.backends.cuda.launches import THREADS

MOST_THREADS = 512
_BYTES_IN_FLIGHT = 64  # for each thread of a loop: enough to cover the latency of memory
_MOST_IN_FLIGHT = 8
_NAMED_OPS = 6
_PLAIN_OPS = ("add", "subtract", "multiply", "divide", "negative", "where", "cast")


@lru_cache(maxsize=1024)
def kernel_name(signature: Signature, has_lanes: bool) -> str:
    """What a profiler shows, such as `row_reduction_max_subtract_exp_sum_divide_float16`.

    That is the kernel's ops in order, and its first result's dtype. A long one drops plain arithmetic first.
    """
    ops = list(
        dict.fromkeys(
            expression.op for expression in signature.fused.expressions if expression.op not in ("operand", "literal")
        )
    )
    telling = sorted(ops, key=lambda op: _PLAIN_OPS.index(op) if op in _PLAIN_OPS else -1)[:_NAMED_OPS]
    words = [op for op in ops if op in telling and op != "cast"] or ["copy"]
    axis = ["row" if signature.along_rows else "column"] if has_lanes else []
    kind = "reduction" if any(expression.is_reduction for expression in signature.fused.expressions) else "pointwise"
    return "_".join([*axis, kind, *words, signature.accesses[-len(signature.fused.results)].dtype])


@lru_cache(maxsize=1024)
def passes_over_data(signature: Signature) -> int:
    """How many times the kernel goes over its reduced axes."""
    return SourceWriter(signature).passes


@lru_cache(maxsize=1024)
def pointwise_source(signature: Signature, tasks: int) -> str:
    """A kernel that serves up to `tasks` sets of buffers at once, each with blocks of its own."""
    writer = SourceWriter(signature)
    return writer.source(
        f"struct Tasks {{ Args args[{tasks}]; }};",
        f"KERNEL __launch_bounds__({THREADS}) {kernel_name(signature, has_lanes=False)}(const Tasks tasks, char*) {{",
        "int task = 0;",
        f"UNROLL for (int t = 1; t < {tasks}; ++t) task += blockIdx.x >= (uint32)tasks.args[t].first_block;",
        "const Args& a = tasks.args[task];",
        f"const Place first = (Place)(blockIdx.x - a.first_block) * {THREADS} + threadIdx.x;",
        f"for (Place k = first; k < (Place)a.kept; k += (Place)a.blocks * {THREADS}) {{",
        *writer.coordinates("k"),
        *writer.loads(writer.invariant),
        *writer.elements([], range(len(signature.fused.results)), signature.vector),
        "}}",
    )


@lru_cache(maxsize=1024)
def reduction_source(signature: Signature) -> str:
    """A kernel whose lanes share the reduced axes. Blocks along y split them further."""
    writer, name = SourceWriter(signature), kernel_name(signature, has_lanes=True)
    lanes, others = "xy" if signature.along_rows else "yx"
    return writer.source(
        f"KERNEL __launch_bounds__({MOST_THREADS}) {name}(const Args a, char* scratch) {{",
        *writer.assumed_block(),
        f"const uint32 lane = threadIdx.{lanes}, lanes = blockDim.{lanes}, step = lanes * gridDim.y;",
        f"const Place place = (Place)blockIdx.x * blockDim.{others} + threadIdx.{others};",
        "const bool live = place < (Place)a.kept;",
        "const Place k = live ? place : 0;",
        *writer.coordinates("k"),
        *writer.loads(writer.invariant),
        *(line for depth in range(writer.passes) for line in _pass(writer, depth)),
        "if (!live || lane) return;",
        *writer.elements([], writer.results(full=False), writer.width),
        "}",
    )


def _pass(writer: SourceWriter, depth: int) -> Lines:
    """Go over the reduced axes once, for whatever has `depth` reductions behind it."""
    reductions, results, operands = writer.work_of_pass(depth)
    # Start where the last pass, or the kernel that wrote the operands, ended: that part is still in the cache.
    backwards = bool(reductions) if writer.passes == 1 else depth % 2 == 1
    yield from writer.declare(reductions)
    yield from _loop(writer, operands, writer.elements(reductions, results, writer.signature.vector), backwards)
    if writer.signature.has_tail:
        single = SourceWriter(writer.signature._replace(vector=1))
        yield "if (live && !blockIdx.y && lane < a.tail) {"
        yield f"const Place r = a.reduced * {writer.signature.vector} + lane;"
        yield from (*single.coordinates("r"), *single.loads(operands), *single.elements(reductions, results, 1), "}")
    yield from writer.across_lanes(reductions)
    if writer.passes == 1 and reductions:
        yield from _across_blocks(writer, reductions)


def _loop(writer: SourceWriter, operands: list[int], body: Lines, backwards: bool) -> Lines:
    """The loop along the reduced axes. It issues several loads before it uses any, to hide their latency."""
    batch = max(1, min(_MOST_IN_FLIGHT, _BYTES_IN_FLIGHT // max(writer.pack_bytes(operands), 1)))
    place = [f"const Place r = {'(Place)a.reduced - 1 - ' * backwards}at;", *writer.coordinates("r")]
    yield "if (live)"
    yield f"for (Place first = blockIdx.y * lanes + lane; first < (Place)a.reduced; first += {batch} * step) {{"
    yield from (f"{writer.pack_type(n)} fetched{n}[{batch}];" for n in operands)
    # Past the end it fetches the first again. Under a condition, each load would wait for the one before to be used.
    yield f"UNROLL for (int u = 0; u < {batch}; ++u) {{"
    yield "const Place at = first + u * step < (Place)a.reduced ? first + u * step : first;"
    yield from (*place, *(f"fetched{n}[u] = {writer.fetch(n)};" for n in operands), "}")
    yield f"UNROLL for (int u = 0; u < {batch}; ++u) if (const Place at = first + u * step; at < (Place)a.reduced) {{"
    yield from (*place, *(f"const auto x{n} = fetched{n}[u];" for n in operands), *body, "}")
    yield "}"


def _across_blocks(writer: SourceWriter, reductions: list[int]) -> Lines:
    """Each block leaves its totals in scratch memory, and the last to finish joins them in a fixed order."""
    yield "if (gridDim.y > 1) {"
    yield f"const int64 row = a.kept * {writer.width};"
    for i, n in enumerate(reductions):
        start = f"scratch + COUNTER_BYTES + {i} * 8 * row * gridDim.y"
        yield f"auto* part{n} = ({writer.expressions[n].dtype}*)({start}) + k * {writer.width};"
        yield "if (live && !lane) " + writer.each_total(f"part{n}[blockIdx.y * row + v] = total{n}[v]")
    yield "if (!arrives_last(scratch)) return;"
    yield from writer.reset(reductions)
    for n in reductions:
        yield f"join_parts<{writer.expressions[n].op.title()}>(total{n}, part{n}, row, gridDim.y, lane, lanes);"
    yield from writer.across_lanes(reductions)
    yield "}"
