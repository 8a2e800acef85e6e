"""The body of a fused kernel. It holds no size and no constant, so one compiled kernel serves for all of those."""

from typing import NamedTuple

from mirrored.compiler.program import MAIN_STREAM, Buffer, Instruction, StreamId
from mirrored.graph import dtypes
from mirrored.graph.primitive import PRIMITIVES


class Expression(NamedTuple):
    """An elementwise primitive or a reduction of earlier expressions, or the `args[0]`-th "operand" or "literal"."""

    op: str
    args: tuple[int, ...]
    dtype: str

    @property
    def is_reduction(self) -> bool:
        return self.op in PRIMITIVES and PRIMITIVES[self.op].is_reduction


class FusedKernel(NamedTuple):
    """Expressions over one shape, which the instruction gives and to which its operands broadcast.

    Every reduction is over `axes`. A result has the full shape, or that shape with `axes` of size 1.
    The exceptions are the `column_sums`, which are over all the other axes, and which no expression reads.
    """

    expressions: tuple[Expression, ...]
    results: tuple[int, ...]
    axes: tuple[int, ...] = ()
    column_sums: tuple[int, ...] = ()  # expressions, by number
    counting: tuple[int, ...] = ()  # the operands that are known to hold 0, 1, 2 ...

    @property
    def is_copy(self) -> bool:
        """Whether its only result is its only operand, in the same dtype."""
        first, *others = self.expressions
        is_plain = all(other.op == "cast" and other.dtype == first.dtype for other in others)
        return first.op == "operand" and is_plain and len(self.results) == 1

    def __str__(self) -> str:
        ops = " ".join(expression.op for expression in self.expressions if expression.op not in ("operand", "literal"))
        return f"{{{ops}}}{list(self.axes) or ''}"


def _instruction(
    expressions: list[Expression], stream_id: StreamId, inputs: list[Buffer], output: Buffer, *literals: float
) -> Instruction:
    attrs = {
        "kernel": FusedKernel(tuple(expressions), (len(expressions) - 1,)),
        "shape": output.shape,
        "literals": literals,
    }
    return Instruction("fused", stream_id, tuple(inputs), (output,), attrs)


def fill(output: Buffer, value: float) -> Instruction:
    """An instruction that sets every element of `output` to `value`."""
    return _instruction([Expression("literal", (0,), output.dtype)], StreamId(output.replica), [], output, value)


def assign(output: Buffer, source: Buffer, stream: int = MAIN_STREAM) -> Instruction:
    """A copy between any two views on one replica, of any dtypes."""
    return fold("", StreamId(output.replica, stream), [source], output)


def fold(op: str, stream_id: StreamId, inputs: list[Buffer], output: Buffer) -> Instruction:
    """Join the inputs with a binary primitive, strictly left to right. 16-bit floats are rounded only at the end."""
    expressions: list[Expression] = []
    dtype = dtypes.widened(output.dtype) if len(inputs) > 1 else output.dtype

    def cast_last(to: str) -> None:
        if expressions[-1].dtype != to:
            expressions.append(Expression("cast", (len(expressions) - 1,), to))

    for index, operand in enumerate(inputs):
        so_far = len(expressions) - 1
        expressions.append(Expression("operand", (index,), operand.dtype))
        cast_last(dtype)
        if index:
            expressions.append(Expression(op, (so_far, len(expressions) - 1), dtype))
    cast_last(output.dtype)
    return _instruction(expressions, stream_id, inputs, output)
