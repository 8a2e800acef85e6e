"""What a layer asks of its inputs."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass
class InputSpec:
    """The dtype, shape or rank that a layer requires of an input, which is checked at each call.

    Assign one to a layer's `input_spec`, or one for each input. Shapes and ranks include the batch axis, and None means
    any. `axes` maps an axis to its size.
    """

    dtype: str | None = None
    shape: Sequence[int | None] | None = None
    ndim: int | None = None
    max_ndim: int | None = None
    min_ndim: int | None = None
    axes: dict[int, int | None] | None = None
    name: str | None = field(default=None, kw_only=True)  # for an input of an exported model

    def check(self, x: Any) -> None:
        """Raise an error if `x` does not meet the requirements."""
        if not hasattr(x, "shape"):
            raise TypeError(f"expected a tensor, but got {type(x).__name__}.")
        rank, exact = len(x.shape), self.ndim if self.shape is None else len(self.shape)
        if exact is not None and rank != exact:
            raise ValueError(f"expected {exact} axes, counting the batch, but got {rank}.")
        if self.min_ndim is not None and rank < self.min_ndim:
            raise ValueError(f"expected at least {self.min_ndim} axes, counting the batch, but got {rank}.")
        if self.max_ndim is not None and rank > self.max_ndim:
            raise ValueError(f"expected at most {self.max_ndim} axes, counting the batch, but got {rank}.")
        if self.dtype is not None and x.dtype != self.dtype:
            raise ValueError(f"expected dtype {self.dtype}, but got {x.dtype}.")
        for axis, size in (dict(enumerate(self.shape or ())) | (self.axes or {})).items():
            if size is not None and x.shape[axis] not in (size, None):
                raise ValueError(f"expected size {size} along axis {axis}, but got {x.shape[axis]}.")


def known_size(shape: Sequence[int | None], axis: int) -> int:
    """The size of an axis that a weight's shape depends on."""
    if (size := shape[axis]) is None:
        raise ValueError(f"the size of axis {axis} must be known to make the weights, but it is None.")
    return size
