"""Matrix products and tensor contractions, which all lower to the matmul primitive."""

import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from mirrored.graph import dtypes
from mirrored.graph import matmul as products
from mirrored.graph.elementwise import apply, promote, where
from mirrored.graph.normalization import widen
from mirrored.graph.reductions import reduce
from mirrored.graph.shapes import axis_of, reshape, transpose
from mirrored.graph.tensor import Tensor
from mirrored.ops.core import rounded_like, to_ints, to_tensor
from mirrored.ops.creation import positions
from mirrored.ops.dispatch import operation
from mirrored.ops.integers import widen_integers
from mirrored.ops.shapes import diagonal, moveaxis, stack, swapaxes

Label = str | int  # a letter, or the place of an axis within an ellipsis, counted from its end

_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


class _Term(NamedTuple):
    """A tensor with a different label for each axis."""

    tensor: Tensor
    labels: list[Label]

    def sizes(self, labels: Sequence[Label]) -> list[int]:
        return [self.tensor.shape[self.labels.index(x)] if x in self.labels else 1 for x in labels]

    def arranged(self, order: Sequence[Label]) -> Tensor:
        """The axes in this order, with one of size 1 for each label that the term lacks."""
        axes = [self.labels.index(x) for x in order if x in self.labels]
        return reshape(transpose(self.tensor, axes), self.sizes(order))

    def matrices(self, stack: list[Label], rows: list[Label], columns: list[Label]) -> Tensor:
        shape = [*self.sizes(stack), math.prod(self.sizes(rows)), math.prod(self.sizes(columns))]
        return reshape(self.arranged(stack + rows + columns), shape)

    def summed_to(self, needed: Sequence[Label]) -> "_Term":
        axes = [axis for axis, x in enumerate(self.labels) if x not in needed]
        kept = [x for x in self.labels if x in needed]
        return _Term(reduce("sum", self.tensor, axes), kept) if axes else self


@operation
def matmul(x1: Any, x2: Any) -> Tensor:
    """The matrix product `x1 @ x2` over the last two axes. Leading axes broadcast."""
    return products.matmul(x1, x2)


@operation
def dot(x1: Any, x2: Any) -> Tensor:
    """As `numpy.dot`: the sum of products over the last axis of `x1` and the second last, or only, axis of `x2`."""
    a, b = map(widen_integers, promote(x1, x2))
    return tensordot(a, b, (-1, max(b.ndim - 2, 0))) if a.ndim and b.ndim else a * b


@operation
def outer(x1: Any, x2: Any) -> Tensor:
    """The outer product of the two flattened inputs, of shape `(x1.size, x2.size)`."""
    a, b = map(widen_integers, promote(to_tensor(x1), to_tensor(x2)))
    return reshape(a, (-1, 1)) * reshape(b, (1, -1))


@operation
def trace(x: Any, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    """The sum of the diagonal at `offset`, in the matrices that `axis1` and `axis2` span."""
    return reduce("sum", diagonal(x, offset, axis1, axis2), -1)


@operation
def tensordot(x1: Any, x2: Any, axes: Any = 2) -> Tensor:
    """Contract the last `axes` axes of `x1` with the first of `x2`, or the axes in a pair `(of x1, of x2)`."""
    a, b = map(widen_integers, promote(x1, x2, at_least="int32"))
    first, second = (range(-axes, 0), range(axes)) if isinstance(axes, int) else map(to_ints, axes)
    ours, theirs = [axis_of(axis, a.ndim) for axis in first], [axis_of(axis, b.ndim) for axis in second]
    if [a.shape[axis] for axis in ours] != [b.shape[axis] for axis in theirs]:
        raise ValueError(f"The axes {axes} of shapes {a.shape} and {b.shape} must have equal sizes.")
    left: list[Label] = list(range(a.ndim))
    right: list[Label] = [ours[theirs.index(i)] if i in theirs else a.ndim + i for i in range(b.ndim)]
    result = [x for x in left + right if x not in ours]
    return _contract(_Term(a, left), _Term(b, right), result).arranged(result)


@operation
def einsum(subscripts: str, *operands: Any) -> Tensor:
    """The Einstein summation `subscripts`, such as "ij,jk->ik". Operands are contracted left to right."""
    tensors = promote(*map(to_tensor, operands), at_least="int32")
    tensors = [widen_integers(x) for x in tensors] if len(tensors) > 1 else tensors
    inputs, output = _parse(subscripts, tensors)
    sizes: dict[Label, int] = {}
    for tensor, labels in zip(tensors, inputs, strict=True):
        for label, size in zip(labels, tensor.shape, strict=True):
            if sizes.get(label, 1) == 1:
                sizes[label] = size
            elif size not in (1, sizes[label]):
                raise ValueError(f"The shapes {[t.shape for t in tensors]} do not fit einsum {subscripts!r}.")
    result, *others = map(_simplified, tensors, inputs)
    for index, term in enumerate(others):
        result = _contract(result, term, output + [x for later in others[index + 1 :] for x in later.labels])
    return result.summed_to(output).arranged(output)


def _parse(subscripts: str, tensors: Sequence[Tensor]) -> tuple[list[list[Label]], list[Label]]:
    """The labels of each operand's axes, and of the result's."""
    error = ValueError(f"einsum {subscripts!r} is no formula for the shapes {[t.shape for t in tensors]}.")

    def labels(text: str, hidden: int) -> list[Label]:
        if not (match := _TERM.fullmatch(text)) or hidden < 0:
            raise error
        return [*match[1], *(range(-hidden, 0) if match[2] else ()), *match[3]]

    left, arrow, right = subscripts.replace(" ", "").partition("->")
    texts = left.split(",")
    hidden = [x.ndim - len(text.replace("...", "")) for text, x in zip(texts, tensors, strict=False)]
    inputs = list(map(labels, texts, hidden))
    if len(texts) != len(tensors) or [len(term) for term in inputs] != [x.ndim for x in tensors]:
        raise error
    if not arrow:
        right = "..." + "".join(sorted(x for x in left if x.isalpha() and left.count(x) == 1))
    output = labels(right, max(hidden))
    if len({x for term in inputs for x in term} & set(output)) != len(output):
        raise error
    return inputs, output


def _simplified(x: Tensor, labels: list[Label]) -> _Term:
    """Without axes of size 1, which broadcast, and with the diagonal taken where a label repeats."""
    labels = [label for label, size in zip(labels, x.shape, strict=True) if size != 1]
    x = reshape(x, [size for size in x.shape if size != 1])
    for axis in reversed(range(x.ndim)):
        if (first := labels.index(labels[axis])) != axis:
            same = positions(x.shape[axis], axis, x.ndim) == positions(x.shape[axis], first, x.ndim)
            x = reduce("sum", where(same, x, 0), axis)
            del labels[axis]
    return _Term(x, labels)


def _contract(a: _Term, b: _Term, needed: list[Label]) -> _Term:
    """Multiply two terms and sum over the labels that are not `needed`, in the order of `needed` if that is free."""
    a, b = a.summed_to(needed + b.labels), b.summed_to(needed + a.labels)
    larger = a if a.tensor.size >= b.tensor.size else b  # keep its axis order, to transpose less data
    shared = [x for x in larger.labels if x in a.labels and x in b.labels]
    stack, inner = [x for x in shared if x in needed], [x for x in shared if x not in needed]
    if not inner:
        labels = [x for x in dict.fromkeys(needed) if x in a.labels + b.labels]
        return _Term(a.arranged(labels) * b.arranged(labels), labels)
    rows, columns = ([x for x in term.labels if x not in shared] for term in (a, b))
    if rows and columns and needed.index(columns[0]) < needed.index(rows[0]):
        a, b, rows, columns = b, a, columns, rows
    flip = a.labels[-1] in rows, b.labels[-1] in inner
    left = a.matrices(stack, inner, rows) if flip[0] else a.matrices(stack, rows, inner)
    right = b.matrices(stack, columns, inner) if flip[1] else b.matrices(stack, inner, columns)
    left, right = promote(left, right)  # a sum may have widened one of them
    result = (
        products.stacked_matmul(left, right, flip)
        if dtypes.is_float(left.dtype)
        else _integer_product(left, right, flip)
    )
    return _Term(reshape(result, a.sizes(stack + rows) + b.sizes(columns)), stack + rows + columns)


def _integer_product(left: Tensor, right: Tensor, flip: tuple[bool, bool]) -> Tensor:
    """The primitive takes only floats, but `matmul` knows how to multiply integers."""
    left, right = (swapaxes(x, -1, -2) if flipped else x for x, flipped in zip((left, right), flip, strict=True))
    return products.matmul(left, right)


@operation
def inner(x1: Any, x2: Any) -> Tensor:
    """The sum of products along the last axis of each."""
    a, b = promote(to_tensor(x1), to_tensor(x2))
    return tensordot(a, b, (-1, -1)) if a.ndim and b.ndim else a * b


@operation
def kron(x1: Any, x2: Any) -> Tensor:
    """The Kronecker product: a copy of `x2` for each element of `x1`, multiplied by it."""
    a, b = promote(to_tensor(x1), to_tensor(x2))
    pairs = list(zip((1,) * (b.ndim - a.ndim) + a.shape, (1,) * (a.ndim - b.ndim) + b.shape, strict=True))
    outer_sizes, inner_sizes = [n for m, _ in pairs for n in (m, 1)], [n for _, m in pairs for n in (1, m)]
    return reshape(reshape(a, outer_sizes) * reshape(b, inner_sizes), [m * n for m, n in pairs])


@operation
def cross(x1: Any, x2: Any, axisa: int = -1, axisb: int = -1, axisc: int = -1, axis: int | None = None) -> Tensor:
    """The cross product of vectors of size 3, or of size 2 with a zero after. Two of size 2 give a number."""
    axisa, axisb, axisc = (axisa, axisb, axisc) if axis is None else (axis,) * 3
    a, b = promote(moveaxis(x1, axisa, -1), moveaxis(x2, axisb, -1), at_least="int32")
    if not {a.shape[-1], b.shape[-1]} <= {2, 3}:
        raise ValueError(f"cross needs vectors of size 2 or 3, but got {a.shape[-1]} and {b.shape[-1]}.")
    u, v = ([x[..., i] if i < x.shape[-1] else 0 for i in range(3)] for x in (a, b))
    parts = [to_tensor(u[i] * v[j] - u[j] * v[i]) for i, j in ((1, 2), (2, 0), (0, 1))]
    return parts[2] if a.shape[-1] == b.shape[-1] == 2 else moveaxis(stack(parts, -1), -1, axisc)


@operation
def cdist(x: Any, y: Any) -> Tensor:
    """(..., m, n): the Euclidean distance from each of the m rows of `x` to each of the n rows of `y`."""
    a, b = promote(to_tensor(x), to_tensor(y), at_least="float32")
    if min(a.ndim, b.ndim) < 2 or a.shape[-1] != b.shape[-1]:
        raise ValueError(f"cdist needs matrices with rows of one size, but got shapes {a.shape} and {b.shape}.")
    squares = reduce("sum", (widen(a)[..., None, :] - widen(b)[..., None, :, :]) ** 2, -1)
    return rounded_like(where(squares == 0, 0, apply("sqrt", where(squares == 0, 1, squares))), a)
