"""CUDA source for fused kernels whose rows fit in registers, as in layer normalization and most softmaxes.

Each lane reads its few vectors of a row once, and no pass computes again what an earlier one has.
`source_writer.py` explains the names.
"""

from functools import lru_cache

from mirrored.backends.cuda.generated.codegen import MOST_THREADS, kernel_name
from mirrored.backends.cuda.generated.source_writer import Lines, Signature, SourceWriter

JOINING_KERNEL = "join_column_sums"


@lru_cache(maxsize=1024)
def streamed_bytes(signature: Signature) -> int:
    """The bytes of registers that a lane needs for each of its vectors."""
    writer = SourceWriter(signature)
    return writer.pack_bytes(_streamed(writer))


@lru_cache(maxsize=1024)
def short_rows_source(signature: Signature, vectors: int) -> str:
    """A kernel in which each lane holds `vectors` vectors of a row. A second kernel joins any column sums."""
    writer, sums = SourceWriter(signature), signature.fused.column_sums
    return writer.source(
        f"KERNEL __launch_bounds__({MOST_THREADS}) {kernel_name(signature, True)}(const Args a, char* scratch) {{",
        *writer.assumed_block(),
        "const uint32 lane = threadIdx.x, lanes = blockDim.x;",
        *(f"float column{n}[{vectors}][{signature.vector}] = {{}};" for n in sums),
        "Place top = (Place)blockIdx.x * blockDim.y;",
        "for (; top < (Place)a.kept; top += gridDim.x * blockDim.y) {" if sums else "{",
        *_row(writer, vectors),
        "}",
        *(line for i, n in enumerate(sums) for line in _leave_column_sum(writer, vectors, i, n)),
        "}",
        *(_joining_kernel(writer) if sums else ()),
    )


def _streamed(writer: SourceWriter) -> list[int]:
    """The operands that differ from row to row. Those that do not are in the cache, and are read as they are used."""
    return [n for n in writer.operands if n not in writer.invariant and any(s != 0 for s in writer.accesses[n].kept)]


def _each_vector(writer: SourceWriter, vectors: int) -> Lines:
    """Open the loop over a lane's vectors. Past the row's end it repeats the last, which is cheaper than a branch."""
    yield f"UNROLL for (int u = 0; u < {vectors}; ++u) {{"
    yield "const bool inside = lane + u * lanes < (Place)a.reduced;"
    yield "const Place r = inside ? lane + u * lanes : (Place)a.reduced - 1;"
    yield from writer.coordinates("r")


def _row(writer: SourceWriter, vectors: int) -> Lines:
    streamed = _streamed(writer)
    yield "const bool live = top + threadIdx.y < (Place)a.kept;"
    yield "const Place k = live ? top + threadIdx.y : 0;"
    yield from (*writer.coordinates("k"), *writer.loads(writer.invariant))
    yield from (f"{writer.pack_type(n)} fetched{n}[{vectors}];" for n in streamed)
    yield from (*_each_vector(writer, vectors), *(f"fetched{n}[u] = {writer.fetch(n)};" for n in streamed), "}")
    if writer.signature.fused.column_sums:
        yield from _prefetch_next_row(writer, vectors)
    for depth in range(writer.passes):
        yield from _pass(writer, vectors, depth)
    writer.carried.clear()
    yield from ("if (live && !lane) {", *writer.elements([], writer.results(full=False), 1), "}")


def _pass(writer: SourceWriter, vectors: int, depth: int) -> Lines:
    """One pass over a row. It keeps all that it computes for later passes, and the compiler drops what is unused."""
    (reductions, results, operands), streamed = writer.work_of_pass(depth), _streamed(writer)
    fused, vector = writer.signature.fused, writer.signature.vector
    totals = [n for n in reductions if n not in fused.column_sums]
    carry = [n for n in writer.needed(writer.targets(reductions, results)) if writer.is_computed(n)]
    yield from (f"Wide<{fused.expressions[n].dtype}> carried{n}[{vectors}][{vector}];" for n in carry)
    yield from (*writer.declare(totals), *_each_vector(writer, vectors))
    yield from (f"const auto x{n} = {f'fetched{n}[u]' if n in streamed else writer.fetch(n)};" for n in operands)
    yield from (f"const auto before{n} = total{n}[0];" for n in totals)
    yield from writer.elements(reductions, results, vector, "live && inside", carry)
    yield from (f"if (!inside) total{n}[0] = before{n};" for n in totals)
    yield from ("}", *writer.across_lanes(totals))
    writer.carried.update(carry)


def _prefetch_next_row(writer: SourceWriter, vectors: int) -> Lines:
    """Prefetch the block's next rows. Column sums use so many registers that few rows are in flight."""
    yield "if (const Place k = top + threadIdx.y + gridDim.x * blockDim.y; k < (Place)a.kept) {"
    yield from (*writer.coordinates("k"), *_each_vector(writer, vectors))
    yield from (f"prefetch({writer.pointer(n)});" for n in _streamed(writer))
    yield "}}"


def _parts(writer: SourceWriter, index: str) -> str:
    """The address of a block's column sums. Scratch memory holds floats of the shape (column sums, blocks, row)."""
    return f"(float*)(scratch + COUNTER_BYTES) + ({index} * a.reduced + r) * {writer.signature.vector}"


def _leave_column_sum(writer: SourceWriter, vectors: int, i: int, n: int) -> Lines:
    yield from _each_vector(writer, vectors)
    yield f"sum_into_first_row(column{n}[u]);"
    yield f"if (inside && !threadIdx.y) store({_parts(writer, f'({i} * a.blocks + blockIdx.x)')}, column{n}[u]);"
    yield "}"


def _joining_kernel(writer: SourceWriter) -> Lines:
    """The kernel that adds the blocks' column sums. x picks columns, y shares the parts, and blockIdx.y the sum."""
    fused, vector = writer.signature.fused, writer.signature.vector
    yield f"KERNEL __launch_bounds__({MOST_THREADS}) {JOINING_KERNEL}(const Args a, char* scratch) {{"
    yield "const Place r = min((Place)thread_index(), (Place)a.reduced - 1);"
    yield f"Pack<float, {vector}> y = {{}};"
    parts = _parts(writer, "blockIdx.y * a.blocks")
    yield f"join_parts<Sum>(y.items, {parts}, a.reduced * {vector}, a.blocks, threadIdx.y, blockDim.y);"
    yield "reduce_column<Sum>(y.items);"
    yield "if (threadIdx.y || thread_index() >= a.reduced) return;"
    yield from writer.coordinates("r")
    for i, total in enumerate(fused.column_sums):
        n = len(writer.operands) + fused.results.index(total)
        yield f"if (blockIdx.y == {i}) put({writer.pointer(n)}, y{writer.along_vector(n)[1]});"
    yield "}"
