"""Linear algebra."""

from typing import Any, NoReturn

from keras_mirrored.src.ops.gradients import jvp as jvp
from keras_mirrored.src.ops.promotion import adapt_all, floating

globals().update(
    adapt_all("cholesky cholesky_inverse det eigh inv lu_factor matrix_power matrix_rank pinv qr svd"),
    **adapt_all("lstsq solve solve_triangular", 2),
    **adapt_all("norm", 1, floating),
)


def eig(x: Any) -> NoReturn:
    raise NotImplementedError("The mirrored back end has no complex tensors, so no `eig`. Use `eigh`, or NumPy.")
