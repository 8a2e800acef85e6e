"""The body of a fused kernel. It names no size and no number, so one kernel serves them all."""

from typing import NamedTuple

from mirrored.compiler.program import MAIN_STREAM, Buffer, Instruction, Lane
from mirrored.graph import dtypes
from mirrored.graph.primitive import PRIMITIVES


class Term(NamedTuple):
    """An elementwise primitive or a reduction of earlier terms, or the `args[0]`-th "operand" or "literal"."""

    op: str
    args: tuple[int, ...]
    dtype: str

    @property
    def is_reduction(self) -> bool:
        return self.op in PRIMITIVES and PRIMITIVES[self.op].is_reduction


class Formula(NamedTuple):
    """Terms over one shape, which the instruction gives and to which its operands broadcast.

    Every reduction is over `axes`. A result has the full shape, or that shape with `axes` of size 1.
    """

    terms: tuple[Term, ...]
    results: tuple[int, ...]
    axes: tuple[int, ...] = ()

    def __str__(self) -> str:
        ops = " ".join(term.op for term in self.terms if term.op not in ("operand", "literal"))
        return f"{{{ops}}}{list(self.axes) or ''}"


def _instruction(terms: list[Term], lane: Lane, inputs: list[Buffer], output: Buffer, *literals: float) -> Instruction:
    attrs = {"formula": Formula(tuple(terms), (len(terms) - 1,)), "shape": output.shape, "literals": literals}
    return Instruction("fused", lane, tuple(inputs), (output,), attrs)


def fill(output: Buffer, value: float) -> Instruction:
    return _instruction([Term("literal", (0,), output.dtype)], Lane(output.replica), [], output, value)


def assign(output: Buffer, source: Buffer, stream: int = MAIN_STREAM) -> Instruction:
    """A copy between any two views on one replica, of any dtypes."""
    return fold("", Lane(output.replica, stream), [source], output)


def fold(op: str, lane: Lane, inputs: list[Buffer], output: Buffer) -> Instruction:
    """Join the inputs with a binary primitive, strictly from left to right. Halves are rounded only at the end."""
    terms: list[Term] = []
    dtype = dtypes.widened(output.dtype) if len(inputs) > 1 else output.dtype

    def cast_last(to: str) -> None:
        if terms[-1].dtype != to:
            terms.append(Term("cast", (len(terms) - 1,), to))

    for index, operand in enumerate(inputs):
        so_far = len(terms) - 1
        terms.append(Term("operand", (index,), operand.dtype))
        cast_last(dtype)
        if index:
            terms.append(Term(op, (so_far, len(terms) - 1), dtype))
    cast_last(output.dtype)
    return _instruction(terms, lane, inputs, output)
