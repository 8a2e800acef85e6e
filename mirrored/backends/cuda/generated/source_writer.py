"""The statements of generated kernels: their arguments, addresses, loads, arithmetic and stores.

In the source, `k` counts places along the kept axes, `r` along the reduced ones, and `v` within a vector.
Buffer n is `a.p<n>`, and expression n is `t<n>`.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from mirrored.backends.cuda.generated import operators
from mirrored.backends.cuda.launches import source_of
from mirrored.compiler.fused_kernels import FusedKernel
from mirrored.graph import dtypes

Lines = Iterator[str]


class Access(NamedTuple):
    """What the source knows of a buffer. Strides are 0, 1, or None for one that is an argument."""

    dtype: str
    kept: tuple[int | None, ...]
    reduced: tuple[int | None, ...]
    packed: bool
    full: bool  # whether it has the kernel's whole shape
    is_sparse: bool = False  # whether it is a row-sparse table, which sparse_rows.cuh reads


class Signature(NamedTuple):
    """All that a generated kernel's source depends on. Instructions with one signature share a kernel."""

    fused: FusedKernel
    accesses: tuple[Access, ...]  # operands, then results
    along_rows: bool
    vector: int
    offset_type: str
    has_tail: bool = False  # whether rows end in less than a whole vector
    block: tuple[int, int] | None = None  # the block's shape, if the kernel is compiled for only one


class SourceWriter:
    """Writes the pieces of a generated kernel, as lines of CUDA C++."""

    def __init__(self, signature: Signature) -> None:
        self.signature, self.expressions, self.accesses = signature, signature.fused.expressions, signature.accesses
        self.operands = range(len(self.accesses) - len(signature.fused.results))
        self.invariant = [n for n in self.operands if not any(s != 0 for s in self.accesses[n].reduced)]
        self.width = 1 if signature.along_rows else signature.vector  # of a thread's totals
        self.carried: set[int] = set()  # the expressions that an earlier pass has left in `carried<n>[u][v]`
        self.depths: list[int] = []  # how many reductions lie behind each expression
        for expression in self.expressions:
            behind = 0 if expression.op in ("operand", "literal") else max(self.depths[arg] for arg in expression.args)
            self.depths.append(behind + expression.is_reduction)
        stored = [self.depths[signature.fused.results[n]] + 1 for n in self.results(full=True)]
        self.passes = max(*self.depths, *stored, 1)

    def results(self, full: bool) -> list[int]:
        """The numbers of the results with the kernel's `full` shape, or else of those that are reduced."""
        pairs = enumerate(zip(self.signature.fused.results, self.accesses[len(self.operands) :], strict=True))
        return [n for n, (y, access) in pairs if access.full == full and y not in self.signature.fused.column_sums]

    def source(self, *kernel: str) -> str:
        index, headers = self.signature.offset_type, source_of("elementwise.cuh", "reduce.cuh", "sparse_rows.cuh")
        return "\n".join([headers, f"typedef {index} Index; typedef u{index} Place;", *self.struct(), *kernel])

    def struct(self) -> Lines:
        """The kernel's `Args` struct. `generated._arguments` packs the same fields."""
        yield "struct Args {"
        yield "int64 first_block, blocks, kept, reduced, tail;"
        for axes, strides in (("k", self.accesses[0].kept), ("r", self.accesses[0].reduced)):
            yield from (f"int64 {axes}_size{axis};" for axis in range(1, len(strides)))
        for n, access in enumerate(self.accesses):
            pointer = f"{'const ' * (n in self.operands)}{access.dtype}*"
            yield f"{f'SparseRows<{access.dtype}>' if access.is_sparse else pointer} p{n};"
            for axes, strides in (("k", access.kept), ("r", access.reduced)):
                yield from (f"int64 p{n}_{axes}{axis};" for axis, stride in enumerate(strides) if stride is None)
        yield from (
            f"alignas(8) {expression.dtype} c{expression.args[0]};"
            for expression in self.expressions
            if expression.op == "literal"
        )
        yield "};"

    def assumed_block(self) -> Lines:
        """Tell the compiler the block's shape, so that it can unroll the joining of the threads' totals."""
        if block := self.signature.block:
            yield f"__builtin_assume(blockDim.x == {block[0]}), __builtin_assume(blockDim.y == {block[1]});"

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
        return f"a.p{n} + {self.offset(n)}"

    def offset(self, n: int) -> str:
        access = self.accesses[n]
        parts = [
            f"{axes}{axis}" + f" * (Index)a.p{n}_{axes}{axis}" * (stride is None)
            for axes, strides in (("k", access.kept), ("r", access.reduced))
            for axis, stride in enumerate(strides)
            if stride != 0
        ]
        return f"({' + '.join(parts) or 0})"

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
        if n in self.signature.fused.counting:
            return f"count_from<{self.accesses[n].dtype}, {count}, Index>({self.offset(n)}{stride})"
        return f"fetch<{count}>({self.pointer(n)}{stride})"

    def loads(self, operands: Iterable[int]) -> Lines:
        return (f"const auto x{n} = {self.fetch(n)};" for n in operands)

    def needed(self, targets: Iterable[int]) -> list[int]:
        """The expressions that the targets depend on, back to operands and the results of earlier passes."""
        found = set(targets)
        for n in range(len(self.expressions) - 1, -1, -1):
            if n in found and self.is_computed(n):
                found.update(self.expressions[n].args)
        return sorted(found)

    def is_computed(self, n: int) -> bool:
        expression = self.expressions[n]
        return expression.op not in ("operand", "literal") and not expression.is_reduction and n not in self.carried

    def targets(self, reductions: Iterable[int], results: Iterable[int]) -> list[int]:
        return [*(self.expressions[n].args[0] for n in reductions), *(self.signature.fused.results[n] for n in results)]

    def elements(
        self, reductions: list[int], results: Iterable[int], width: int, when: str = "true", carry: Iterable[int] = ()
    ) -> Lines:
        """For each element of a vector, feed the reductions and compute the results. Store them if `when` holds."""
        stored = {len(self.operands) + n: self.signature.fused.results[n] for n in results}
        for n in stored:
            yield f"Pack<{self.accesses[n].dtype}, {width}> y{n};"
        yield f"UNROLL for (int v = 0; v < {width}; ++v) {{"
        yield from map(self.expression, self.needed([*self.targets(reductions, []), *stored.values()]))
        yield from (f"carried{n}[u][v] = t{n};" for n in carry)
        for n in reductions:
            op, args, _ = self.expressions[n]
            if n in self.signature.fused.column_sums:
                yield f"if (live) column{n}[u][v] += t{args[0]};"
            else:
                yield f"{self.total(n)} = {op.title()}::join({self.total(n)}, t{args[0]});"
        for n, expression in stored.items():
            value = f"{'exact' if self.is_rounded(expression) else 't'}{expression}"
            yield f"y{n}.items[v] = narrow<{self.accesses[n].dtype}>({value});"
        yield "}"
        yield from (f"if ({when}) put({self.pointer(n)}, y{n}{self.along_vector(n)[1]});" for n in stored)

    def total(self, n: int) -> str:
        return f"total{n}[{0 if self.signature.along_rows else 'v'}]"

    def is_rounded(self, n: int) -> bool:
        expression = self.expressions[n]
        return expression.op in operators.EXPRESSIONS and operators.needs_rounding(expression, self.expressions)

    def expression(self, n: int) -> str:
        op, args, dtype = expression = self.expressions[n]
        if n in self.carried:
            return f"const auto t{n} = carried{n}[u][v];"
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

    def work_of_pass(self, depth: int) -> tuple[list[int], list[int], list[int]]:
        """The reductions and the results that have `depth` reductions behind them, and the operands that vary."""
        reductions = [n for n, t in enumerate(self.expressions) if t.is_reduction and self.depths[n] == depth + 1]
        results = [n for n in self.results(full=True) if self.depths[self.signature.fused.results[n]] == depth]
        needed = (self.expressions[n] for n in self.needed(self.targets(reductions, results)))
        return reductions, results, [t.args[0] for t in needed if t.op == "operand" and t.args[0] not in self.invariant]

    def pack_type(self, n: int) -> str:
        return f"Pack<{self.accesses[n].dtype}, {self.along_vector(n)[0]}>"

    def pack_bytes(self, operands: Iterable[int]) -> int:
        """The bytes of registers that hold one vector of each of these operands."""
        read = [n for n in operands if n not in self.signature.fused.counting]
        return sum(max(4, dtypes.ITEMSIZE[self.accesses[n].dtype] * self.along_vector(n)[0]) for n in read)

    def each_total(self, statement: str) -> str:
        return f"UNROLL for (int v = 0; v < {self.width}; ++v) {statement};"

    def declare(self, reductions: list[int]) -> Lines:
        yield from (f"{self.expressions[n].dtype} total{n}[{self.width}];" for n in reductions)
        yield from self.reset(reductions)

    def reset(self, reductions: list[int]) -> Lines:
        return (self.each_total(f"total{n}[v] = {operators.identity(self.expressions[n])}") for n in reductions)

    def across_lanes(self, reductions: list[int]) -> Lines:
        function = "reduce_row" if self.signature.along_rows else "reduce_column"
        return (f"{function}<{self.expressions[n].op.title()}>(total{n});" for n in reductions)
