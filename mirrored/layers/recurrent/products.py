"""The matrix products of a recurrence, arranged so that little work stays inside its loop."""

from collections.abc import Sequence

from mirrored import ops
from mirrored.graph.custom import with_gradient
from mirrored.graph.elementwise import full
from mirrored.graph.matmul import product
from mirrored.graph.tensor import Tensor


def affine(x: Tensor, kernel: Tensor, bias: Tensor | None) -> Tensor:
    y = ops.matmul(ops.cast(x, kernel.dtype), kernel)
    return y if bias is None else y + bias


def stack_steps(steps: Sequence[Tensor], cut: int) -> Tensor:
    """`ops.stack`, as the two pieces on either side of `cut`.

    The states that go into the steps and those that come out differ only at the ends. Cut there, their
    stacks have a piece in common, which the compiler makes once.
    """
    return ops.concatenate([ops.stack(piece) for piece in (steps[:cut], steps[cut:]) if piece])


class LoopedProduct:
    """`x @ kernel + bias`, to be called once in each of `length` steps with an `x` of `batch` rows.

    Differentiated as it stands, the kernel would get a small product and a sum at every step. So each step
    hands the gradient of its result to a tap, one slice of a tensor that is never computed. The taps'
    gradients arrive there stacked, and one product with the stacked `x`s gives the kernel's.
    """

    def __init__(self, kernel: Tensor, bias: Tensor | None, length: int, batch: int) -> None:
        self.kernel, self.bias = kernel, bias
        self.operands: list[Tensor] = []
        weights = [kernel] if bias is None else [kernel, bias]
        unused = full((length, batch, kernel.shape[1]), 0, kernel.dtype)
        self.taps = ops.unstack(with_gradient([unused], weights, self._weight_gradients)[0])

    def __call__(self, x: Tensor) -> Tensor:
        x, tap = ops.cast(x, self.kernel.dtype), self.taps[len(self.operands)]
        self.operands.append(x)
        return with_gradient([affine(x, self.kernel, self.bias)], [x, tap], self._step_gradients)[0]

    def _step_gradients(self, g: Tensor) -> list[Tensor]:
        return [product(g, self.kernel, (False, True)), g]

    def _weight_gradients(self, stacked: Tensor) -> list[Tensor]:
        x, g = (ops.reshape(y, (-1, y.shape[-1])) for y in (stack_steps(self.operands, 1), stacked))
        kernel = product(x, g, (True, False))
        return [kernel] if self.bias is None else [kernel, g]
