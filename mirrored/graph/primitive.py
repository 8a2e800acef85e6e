"""The definition of a primitive: all that the tracer, the compiler and the NumPy back end know about an operation."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mirrored.graph import dtypes

Spec = tuple[tuple[int, ...], str]  # a shape and a dtype
# One label for each axis of a tensor, in the manner of einsum.
Labels = Sequence[Hashable]


class Kind(Enum):
    """How a primitive runs, which is most of what a pass needs to know about it."""

    ELEMENTWISE = auto()  # fused into generated kernels
    REDUCTION = auto()  # likewise
    VIEW = auto()  # describes its operand's memory differently, and runs nothing
    ALIAS = auto()  # its results are its first operands. Only differentiation tells them apart.
    LIGHT = auto()  # a copy or a check, which takes about one pass over memory
    KERNEL = auto()  # has a handwritten kernel
    LIBRARY = auto()  # a call to cuBLASLt or cuDNN: heavy work, beside which other work can hide
    COLLECTIVE = auto()  # exchanges data between replicas
    HOST = auto()  # runs in NumPy, between two parts of a step
    CONTROL = auto()  # runs the subgraphs in its attribute "bodies"


@dataclass(frozen=True, eq=False, repr=False)
class Primitive:
    """An operation of the graph, with its rules. Each rule takes the node's attributes as keywords."""

    name: str
    kind: Kind
    # (*operands) -> the result's shape and dtype, or a list of those for several results.
    infer: Callable[..., Spec | list[Spec]]
    # (*arrays) -> the result in NumPy, or a tuple of them. Half-precision operands arrive as float32.
    evaluate: Callable[..., Any] | None = None
    # (gradient of the first result, that result, *operands) -> each operand's gradient, still broadcast, or None.
    gradient: Callable[..., Sequence[Any]] | None = None
    # The general form of that: (node, each result's gradient or None, whether each operand's is wanted), no keywords.
    vjp: Callable[..., Sequence[Any]] | None = None
    # False if no gradient flows through it, as for `floor`.
    differentiable: bool = True
    # Which axes replicas may split: a string such as "b-d bm bmd", or (*operands, *results) -> the labels of each.
    # Axes with one label are split alike, and "-" or None never. A result that lacks the split label is a partial sum.
    axes: str | Callable[..., Sequence[Labels]] | None = None
    # (*operands, *results), without keywords -> how many multiply-adds it takes.
    cost: Callable[..., float] | None = None
    # (*operands) -> the same results from other primitives, for wherever a kernel or one of the rules is missing.
    decomposition: Callable[..., Sequence[Any]] | None = None
    # (*operands) -> the results by a way that is quicker or safer for these operands, or else None.
    rewrite: Callable[..., Sequence[Any] | None] | None = None
    # Whether every element of its only operand is in the result exactly once.
    rearranges: bool = False
    # Whether its kernels count elements in 64 bits. Others are limited to tensors of fewer than 2^31.
    takes_huge_tensors: bool = False
    # An axis along which its kernel can read a slice of a dense tensor where it lies.
    strided_axis: int | None = None
    # Whether its kernel can write its results straight into their places in a concatenation.
    writes_strided: bool = False
    # Whether running it twice differs from running it once, so that it may not be merged or moved out of a loop.
    has_effects: bool = False
    # For a reduction: the elementwise primitive that joins two of its results.
    joined_by: str = ""
    # For an elementwise primitive: about how many instructions a GPU spends on one element.
    instructions: int = 1

    def __post_init__(self) -> None:
        if PRIMITIVES.setdefault(self.name, self) is not self:
            raise ValueError(f"There is a primitive named {self.name!r} already.")

    def __repr__(self) -> str:
        return self.name

    # These are cached, since every pass asks them of every node.

    @cached_property
    def is_elementwise(self) -> bool:
        return self.kind is Kind.ELEMENTWISE

    @cached_property
    def is_reduction(self) -> bool:
        return self.kind is Kind.REDUCTION

    @cached_property
    def is_fusible(self) -> bool:
        return self.kind is Kind.ELEMENTWISE or self.kind is Kind.REDUCTION

    @cached_property
    def is_view(self) -> bool:
        return self.kind is Kind.VIEW

    @cached_property
    def is_library_call(self) -> bool:
        return self.kind is Kind.LIBRARY

    @cached_property
    def is_heavy(self) -> bool:
        """Whether it takes much longer than a pass over its operands, as a product or a loop does."""
        return self.kind in (Kind.LIBRARY, Kind.KERNEL, Kind.HOST, Kind.CONTROL)

    @cached_property
    def is_collective(self) -> bool:
        return self.kind is Kind.COLLECTIVE

    @cached_property
    def runs_on_host(self) -> bool:
        return self.kind is Kind.HOST

    @cached_property
    def is_control_flow(self) -> bool:
        return self.kind is Kind.CONTROL

    def result_specs(self, operands: Sequence[Any], attrs: dict[str, Any]) -> list[Spec]:
        """The shape and dtype of each result."""
        specs = self.infer(*operands, **attrs)
        return specs if isinstance(specs, list) else [specs]

    def run(
        self, arrays: Sequence[NDArray[Any]], result_dtypes: Sequence[str], attrs: dict[str, Any]
    ) -> list[NDArray[Any]]:
        """The results of the NumPy rule, rounded to these dtypes."""
        if self.evaluate is None:
            raise NotImplementedError(f"The primitive {self.name!r} has no NumPy rule.")
        with np.errstate(all="ignore"):
            results = self.evaluate(*map(widen_array, arrays), **attrs)
            pairs = zip(results if isinstance(results, tuple) else [results], result_dtypes, strict=True)
            return [np.asarray(result).astype(dtypes.to_numpy(dtype), copy=False) for result, dtype in pairs]


# By name, which is how programs and back ends refer to them.
PRIMITIVES: dict[str, Primitive] = {}


def widen_array(array: NDArray[Any]) -> NDArray[Any]:
    """16-bit floats as float32. NumPy's arithmetic on them is slow, and their sums stall."""
    return array.astype(np.float32) if array.itemsize == 2 and array.dtype.kind not in "iu" else array


def like_first(x: Any, *others: Any, **attrs: Any) -> Spec:
    """The shape rule of a primitive whose result has the shape and dtype of its first operand."""
    return x.shape, x.dtype


def trailing_axes(*tensors: Any, **attrs: Any) -> list[Labels]:
    """The partition rule of a primitive whose tensors line up at their last axes, as in broadcasting."""
    return [range(-tensor.ndim, 0) for tensor in tensors]


def row_by_row(*tensors: Any, **attrs: Any) -> list[Labels]:
    """The partition rule of a primitive that treats each index of axis 0 on its own."""
    return ["b" + "-" * (tensor.ndim - 1) for tensor in tensors]
