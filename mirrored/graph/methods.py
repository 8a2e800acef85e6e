"""What the operators and methods of `Operators` compute, for tensors and variables."""

from functools import partial

from mirrored.graph import dtypes, elementwise, indexing, matmul, shapes
from mirrored.graph.operators import METHODS
from mirrored.graph.primitive import PRIMITIVES
from mirrored.graph.tensor import as_tensor

METHODS.update({name: partial(elementwise.apply, name) for name, op in PRIMITIVES.items() if op.is_elementwise})
METHODS.update(
    get_item=indexing.get_item,
    matmul=matmul.matmul,
    cast=lambda x, dtype: elementwise.cast(getattr(x, "value", x), dtypes.standardize(dtype)),
    reshape=lambda x, shape: shapes.reshape(as_tensor(x), shape),
    transpose=lambda x: shapes.transpose(as_tensor(x), range(x.ndim)[::-1]),
)
