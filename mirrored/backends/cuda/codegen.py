"""CUDA source for fused kernels. Sizes, strides and literals are arguments, so few kernels are compiled.

In the source, `k` counts places along the kept axes, `r` along the reduced ones, and `v` within a vector.
Buffer n is `a.p<n>`, and expression n is `t<n>`. A thread fetches for several places `u` before it computes any.
"""

from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import NamedTuple

from mirrored.backends.cuda import operators
from mirrored.backends.cuda.launches import THREADS, source_of
from mirrored.compiler.fused_kernels import FusedKernel
from mirrored.graph import dtypes

MOST_THREADS = 512
_BYTES_IN_FLIGHT = 64  # for each thread of a loop: enough to cover the latency of memory
_NAMED_OPS = 6
_PLAIN_OPS = ("add", "subtract", "multiply", "divide", "negative", "where", "cast")
Lines = Iterator[str]


class Access(NamedTuple):
    """What the source knows of a buffer. Strides are 0, 1, or None for one that is an argument."""

    dtype: str
    kept: tuple[int | None, ...]
    reduced: tuple[int | None, ...]
    packed: bool
    full: bool  # whether it has the kernel's whole shape


class Signature(NamedTuple):
    """All that the source depends on."""

    fused: FusedKernel
    accesses: tuple[Access, ...]  # operands, then results
    along_rows: bool
    vector: int
    offset_type: str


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


def passes_over_data(signature: Signature) -> int:
    return _Writer(signature).passes


@lru_cache(maxsize=1024)
def pointwise_source(signature: Signature, tasks: int) -> str:
    """A kernel that serves up to `tasks` sets of buffers at once, each with blocks of its own."""
    writer = _Writer(signature)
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
    writer, name = _Writer(signature), kernel_name(signature, has_lanes=True)
    lanes, others = "xy" if signature.along_rows else "yx"
    return writer.source(
        f"KERNEL __launch_bounds__({MOST_THREADS}) {name}(const Args a, char* scratch) {{",
        f"const uint32 lane = threadIdx.{lanes}, lanes = blockDim.{lanes}, step = lanes * gridDim.y;",
        f"const Place place = (Place)blockIdx.x * blockDim.{others} + threadIdx.{others};",
        "const bool live = place < (Place)a.kept;",
        "const Place k = live ? place : 0;",
        *writer.coordinates("k"),
        *writer.loads(writer.invariant),
        *(line for depth in range(writer.passes) for line in writer.one_pass(depth)),
        "if (!live || lane) return;",
        *writer.elements([], writer.results(full=False), writer.width),
        "}",
    )


class _Writer:
    def __init__(self, signature: Signature) -> None:
        self.signature, self.expressions, self.accesses = signature, signature.fused.expressions, signature.accesses
        self.operands = range(len(self.accesses) - len(signature.fused.results))
        self.invariant = [n for n in self.operands if not any(s != 0 for s in self.accesses[n].reduced)]
        self.width = 1 if signature.along_rows else signature.vector  # of a thread's totals
        self.depths: list[int] = []  # how many reductions lie behind each expression
        for expression in self.expressions:
            behind = 0 if expression.op in ("operand", "literal") else max(self.depths[arg] for arg in expression.args)
            self.depths.append(behind + expression.is_reduction)
        stored = [self.depths[signature.fused.results[n]] + 1 for n in self.results(full=True)]
        self.passes = max(*self.depths, *stored, 1)

    def results(self, full: bool) -> list[int]:
        return [n for n, access in enumerate(self.accesses[len(self.operands) :]) if access.full == full]

    def source(self, *kernel: str) -> str:
        index, headers = self.signature.offset_type, source_of("elementwise.cuh", "reduce.cuh")
        return "\n".join([headers, f"typedef {index} Index; typedef u{index} Place;", *self.struct(), *kernel])

    def struct(self) -> Lines:
        """`generated._arguments` packs the same fields."""
        yield "struct Args {"
        yield "int64 first_block, blocks, kept, reduced;"
        for axes, strides in (("k", self.accesses[0].kept), ("r", self.accesses[0].reduced)):
            yield from (f"int64 {axes}_size{axis};" for axis in range(1, len(strides)))
        for n, access in enumerate(self.accesses):
            yield f"{'const ' * (n in self.operands)}{access.dtype}* p{n};"
            for axes, strides in (("k", access.kept), ("r", access.reduced)):
                yield from (f"int64 p{n}_{axes}{axis};" for axis, stride in enumerate(strides) if stride is None)
        yield from (
            f"alignas(8) {expression.dtype} c{expression.args[0]};"
            for expression in self.expressions
            if expression.op == "literal"
        )
        yield "};"

    def coordinates(self, axes: str) -> Lines:
        """Split `k` or `r` into a coordinate for each axis."""
        count = len(self.accesses[0].kept if axes == "k" else self.accesses[0].reduced)
        has_vectors = (axes == "r") == self.signature.along_rows
        yield f"Place {axes}_rest = {axes}{f' * {self.signature.vector}' * has_vectors};"
        for axis in range(count - 1, 0, -1):
            size = f"(Place)a.{axes}_size{axis}"
            yield f"const Index {axes}{axis} = {axes}_rest % {size}; {axes}_rest /= {size};"
        yield f"const Index {axes}0 = {axes}_rest;"

    def pointer(self, n: int) -> str:
        access = self.accesses[n]
        parts = [
            f"{axes}{axis}" + f" * (Index)a.p{n}_{axes}{axis}" * (stride is None)
            for axes, strides in (("k", access.kept), ("r", access.reduced))
            for axis, stride in enumerate(strides)
            if stride != 0
        ]
        return f"a.p{n} + ({' + '.join(parts) or 0})"

    def along_vector(self, n: int) -> tuple[int, str]:
        """How many of a buffer's elements a thread has, and the stride argument if they are not packed."""
        access = self.accesses[n]
        axes, strides = ("r", access.reduced) if self.signature.along_rows else ("k", access.kept)
        if strides[-1] == 0:
            return 1, ""
        stride = "1" if strides[-1] == 1 else f"(Index)a.p{n}_{axes}{len(strides) - 1}"
        return self.signature.vector, "" if access.packed else f", {stride}"

    def fetch(self, n: int) -> str:
        count, stride = self.along_vector(n)
        return f"fetch<{count}>({self.pointer(n)}{stride})"

    def loads(self, operands: Iterable[int]) -> Lines:
        return (f"const auto x{n} = {self.fetch(n)};" for n in operands)

    def needed(self, targets: Iterable[int]) -> list[int]:
        """The expressions behind the targets, back to operands and finished reductions."""
        found = set(targets)
        for n in range(len(self.expressions) - 1, -1, -1):
            if (
                n in found
                and self.expressions[n].op not in ("operand", "literal")
                and not self.expressions[n].is_reduction
            ):
                found.update(self.expressions[n].args)
        return sorted(found)

    def targets(self, reductions: Iterable[int], results: Iterable[int]) -> list[int]:
        return [*(self.expressions[n].args[0] for n in reductions), *(self.signature.fused.results[n] for n in results)]

    def elements(self, reductions: list[int], results: Iterable[int], width: int) -> Lines:
        """For each element of a vector, feed the reductions and compute the results; then store those."""
        stored = {len(self.operands) + n: self.signature.fused.results[n] for n in results}
        for n in stored:
            yield f"Pack<{self.accesses[n].dtype}, {width}> y{n};"
        yield f"UNROLL for (int v = 0; v < {width}; ++v) {{"
        yield from map(self.expression, self.needed([*self.targets(reductions, []), *stored.values()]))
        for n in reductions:
            op, args, _ = self.expressions[n]
            yield f"{self.total(n)} = {op.title()}::join({self.total(n)}, t{args[0]});"
        for n, expression in stored.items():
            value = f"{'exact' if self.is_rounded(expression) else 't'}{expression}"
            yield f"y{n}.items[v] = narrow<{self.accesses[n].dtype}>({value});"
        yield "}"
        yield from (f"put({self.pointer(n)}, y{n}{self.along_vector(n)[1]});" for n in stored)

    def total(self, n: int) -> str:
        return f"total{n}[{0 if self.signature.along_rows else 'v'}]"

    def is_rounded(self, n: int) -> bool:
        expression = self.expressions[n]
        return expression.op in operators.EXPRESSIONS and operators.needs_rounding(expression, self.expressions)

    def expression(self, n: int) -> str:
        op, args, dtype = expression = self.expressions[n]
        if op == "operand":
            value = f"widen(x{args[0]}.items[{'v' if self.along_vector(args[0])[0] > 1 else 0}])"
        elif op == "literal":
            value = f"widen(a.c{args[0]})"
        else:
            value = (
                self.total(n)
                if expression.is_reduction
                else operators.source_of(expression, [f"t{arg}" for arg in args])
            )
        if self.is_rounded(n):
            return f"const float exact{n} = {value}, t{n} = widen(narrow<{dtype}>(exact{n}));"
        return f"const {dtypes.widened(dtype)} t{n} = {value};"

    def one_pass(self, depth: int) -> Lines:
        """Go over the reduced axes once, for whatever has `depth` reductions behind it."""
        reductions = [n for n, t in enumerate(self.expressions) if t.is_reduction and self.depths[n] == depth + 1]
        results = [n for n in self.results(full=True) if self.depths[self.signature.fused.results[n]] == depth]
        expressions = [self.expressions[n] for n in self.needed(self.targets(reductions, results))]
        yield from (f"{self.expressions[n].dtype} total{n}[{self.width}];" for n in reductions)
        yield from self.reset(reductions)
        varying = [
            expression.args[0]
            for expression in expressions
            if expression.op == "operand" and expression.args[0] not in self.invariant
        ]
        yield from self.loop(varying, self.elements(reductions, results, self.signature.vector), bool(reductions))
        yield from self.across_lanes(reductions)
        if self.passes == 1 and reductions:
            yield from self.across_blocks(reductions)

    def loop(self, operands: list[int], body: Lines, backwards: bool) -> Lines:
        """Totals go backwards: the end of their input was written last, and is the part that is still in cache."""
        packs = {n: (self.accesses[n].dtype, self.along_vector(n)[0]) for n in operands}
        nbytes = sum(max(4, dtypes.ITEMSIZE[dtype] * count) for dtype, count in packs.values())
        batch = max(1, min(2 if self.signature.along_rows else 8, _BYTES_IN_FLIGHT // max(nbytes, 1)))
        place = "(Place)a.reduced - 1 - (first + u * step)" if backwards and self.passes == 1 else "first + u * step"
        each = [
            f"UNROLL for (int u = 0; u < {batch}; ++u) if (first + u * step < (Place)a.reduced) {{",
            f"const Place r = {place};",
            *self.coordinates("r"),
        ]
        yield "if (live)"
        yield f"for (Place first = blockIdx.y * lanes + lane; first < (Place)a.reduced; first += {batch} * step) {{"
        yield from (f"Pack<{dtype}, {count}> fetched{n}[{batch}];" for n, (dtype, count) in packs.items())
        yield from (*each, *(f"fetched{n}[u] = {self.fetch(n)};" for n in operands), "}")
        yield from (*each, *(f"const auto x{n} = fetched{n}[u];" for n in operands), *body, "}")
        yield "}"

    def each_total(self, statement: str) -> str:
        return f"UNROLL for (int v = 0; v < {self.width}; ++v) {statement};"

    def reset(self, reductions: list[int]) -> Lines:
        return (self.each_total(f"total{n}[v] = {operators.identity(self.expressions[n])}") for n in reductions)

    def across_lanes(self, reductions: list[int]) -> Lines:
        function = "reduce_row" if self.signature.along_rows else "reduce_column"
        return (f"{function}<{self.expressions[n].op.title()}>(total{n});" for n in reductions)

    def across_blocks(self, reductions: list[int]) -> Lines:
        """Each block leaves its totals in scratch memory, and the last to finish joins them in a fixed order."""
        yield "if (gridDim.y > 1) {"
        yield f"const int64 row = a.kept * {self.width};"
        for i, n in enumerate(reductions):
            start = f"scratch + COUNTER_BYTES + {i} * 8 * row * gridDim.y"
            yield f"auto* part{n} = ({self.expressions[n].dtype}*)({start}) + k * {self.width};"
            yield "if (live && !lane) " + self.each_total(f"part{n}[blockIdx.y * row + v] = total{n}[v]")
        yield "if (!arrives_last(scratch)) return;"
        yield from self.reset(reductions)
        for n in reductions:
            yield f"join_parts<{self.expressions[n].op.title()}>(total{n}, part{n}, row, lane, lanes);"
        yield from self.across_lanes(reductions)
        yield "}"
