"""Where a functional graph starts."""

from collections.abc import Sequence
from typing import Any, ClassVar

from mirrored.layers.layer import Layer, catalog
from mirrored.layers.symbolic import KerasTensor, LayerCall, as_shape, is_shape


@catalog.add()
class InputLayer(Layer):
    """The layer that `Input` creates, with the same arguments. It may start a `Sequential`."""

    built = True
    _unsupported: ClassVar = {
        "sparse": (None, False),
        "ragged": (None, False),
        "optional": (False,),
        "input_tensor": (None,),
    }

    def __init__(
        self,
        shape: Sequence[int | None] | None = None,
        batch_size: int | None = None,
        dtype: Any = None,
        *,
        batch_shape: Sequence[int | None] | None = None,
        name: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(name=name, **kwargs)
        shape = self._input_shape if shape is None else shape
        if (shape is None) == (batch_shape is None) or (batch_shape is not None and batch_size is not None):
            raise ValueError("An Input needs either `shape` (with `batch_size`, if you like) or `batch_shape`.")
        given = batch_shape if shape is None else shape
        if given is None or not is_shape(given) or any(size is not None and size < 0 for size in given):
            raise ValueError(f"An Input's shape must be a tuple of sizes or None, like (8,), but got {given!r}.")
        sizes = given if shape is None else (batch_size, *given)
        self.batch_shape = as_shape(sizes)
        self._nodes.append(LayerCall(self, (), {}, KerasTensor(self.batch_shape, dtype or "float32")))

    @property
    def dtype(self) -> str:
        return self.output.dtype

    def get_config(self) -> dict[str, Any]:
        return {"name": self.name, "batch_shape": list(self.batch_shape), "dtype": self.dtype}


def Input(
    shape: Sequence[int | None] | None = None,
    batch_size: int | None = None,
    dtype: Any = None,
    sparse: bool | None = None,
    ragged: bool | None = None,
    batch_shape: Sequence[int | None] | None = None,
    name: str | None = None,
    tensor: None = None,
    optional: bool = False,
) -> KerasTensor:
    """Create a symbolic input, to start a functional or `Sequential` model.

    `shape` leaves out the batch axis, and None in it means any size. Alternatively, `batch_shape` includes that axis.
    `dtype` defaults to "float32", and may be "string". `sparse`, `ragged`, `tensor` and `optional` are not supported.
    """
    options = {"sparse": sparse, "ragged": ragged, "input_tensor": tensor, "optional": optional}
    return InputLayer(shape, batch_size, dtype, batch_shape=batch_shape, name=name, **options).output
