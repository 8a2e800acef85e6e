"""The primitives that only the compiler makes. They come after differentiation, and most have no NumPy rule."""

from typing import Any

from mirrored.graph.elementwise import joint_shape
from mirrored.graph.primitive import Kind, Primitive, Spec, like_first, trailing_axes
from mirrored.graph.tensor import Tensor


def _fused_specs(*operands: Tensor, domain: Tensor, specs: list[Spec], **attrs: Any) -> list[Spec]:
    if joint_shape("A fused kernel", [*operands, domain]) != domain.shape:
        raise ValueError(f"The operands of a fused kernel must broadcast to its shape, {domain.shape}.")
    return specs


# Puts a tensor in the attribute `slot`, in that slot's dtype if it names one.
STORE = Primitive(
    "store", Kind.ELEMENTWISE, lambda x, slot: (x.shape, slot.dtype or x.dtype), lambda x, slot: x, axes=trailing_axes
)
# The last node of a body. Its operands are the body's results.
RETURN = Primitive("return", Kind.LIGHT, lambda *results: [(y.shape, y.dtype) for y in results])
# The last node of a step's head. Its results are the inputs of the step's tail: see `splicing.py`.
HAND_OVER = Primitive("hand_over", Kind.LIGHT, RETURN.infer)
# The roots of dead code elimination. Any other node is dropped unless one of these depends on it.
SINKS = frozenset({STORE, RETURN, HAND_OVER})
# A replica's part of a replicated tensor. The result's layout says which part.
SHARD = Primitive("shard", Kind.VIEW, like_first)
# A scalar that is `values[r]` on replica r.
PER_REPLICA = Primitive("per_replica", Kind.LIGHT, lambda values, dtype: ((), dtype))
# Takes any number of operands, which travel as one bucket. 16-bit floats may be summed into a wider `dtype`.
ALL_REDUCE = Primitive(
    "all_reduce", Kind.COLLECTIVE, lambda *operands, dtype=None, **_: [(x.shape, dtype or x.dtype) for x in operands]
)
ALL_GATHER = Primitive("all_gather", Kind.COLLECTIVE, like_first)
# Elementwise work and reductions as one generated kernel: see `fused_kernels.py`.
FUSED = Primitive("fused", Kind.LIGHT, _fused_specs)
# Only programs have this one. It moves dense bytes, and it alone may read another replica or the host.
COPY = Primitive("copy", Kind.LIGHT, like_first)
