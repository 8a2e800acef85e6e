"""Convolutions, with the channels last."""

from collections.abc import Sequence
from typing import Any, ClassVar

from mirrored import activations, ops
from mirrored.graph.tensor import Tensor
from mirrored.layers.dense import Affine
from mirrored.layers.input_spec import InputSpec, channels_last, known_size, one_of, positive, positives
from mirrored.layers.layer import catalog
from mirrored.layers.symbolic import PartialShape


class Conv(Affine):
    """A convolution over `rank` axes. The kernel is `(*kernel_size, channels / groups, filters)`."""

    rank: ClassVar[int]
    _paddings: ClassVar[tuple[str, ...]] = ("valid", "same")

    def __init__(
        self,
        filters: int,
        kernel_size: int | Sequence[int],
        strides: int | Sequence[int] = 1,
        padding: str = "valid",
        data_format: str | None = None,
        dilation_rate: int | Sequence[int] = 1,
        groups: int = 1,
        activation: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        """The other arguments are `use_bias` and the kernel's and bias's initializers and so on."""
        super().__init__(*args, **kwargs)
        self.filters = positive("filters", filters)
        self.kernel_size = positives("kernel_size", kernel_size, self.rank)
        self.strides = positives("strides", strides, self.rank)
        self.padding = one_of("padding", padding, self._paddings)
        self.data_format = channels_last(data_format)
        self.dilation_rate = positives("dilation_rate", dilation_rate, self.rank)
        self.groups = positive("groups", groups)
        self.activation = activations.get(activation)
        self.input_spec = InputSpec(ndim=self.rank + 2)
        if self.filters % self.groups:
            raise ValueError(f"`groups` must divide `filters`, but got {groups} and {filters}.")
        if max(self.strides) > 1 and max(self.dilation_rate) > 1:
            raise ValueError(f"`strides` or `dilation_rate` must be 1, but got {strides} and {dilation_rate}.")

    def build(self, input_shape: PartialShape) -> None:
        channels = known_size(input_shape, -1)
        if channels % self.groups:
            raise ValueError(f"`groups` must divide the input's channels, but got {self.groups} and {channels}.")
        self._add_kernel_and_bias((*self.kernel_size, channels // self.groups, self.filters), (self.filters,))
        self.input_spec = InputSpec(ndim=self.rank + 2, axes={-1: channels})

    def call(self, inputs: Tensor) -> Tensor:
        x = ops.cast(inputs, self.compute_dtype)
        y = ops.conv(x, self.kernel, self.strides, self.padding, dilation_rate=self.dilation_rate)
        return self.activation(y if self.bias is None else y + self.bias)


@catalog.add()
class Conv1D(Conv):
    """A convolution over `(batch, steps, channels)`. With "causal" padding, no step sees a later one."""

    rank = 1
    _paddings = ("valid", "same", "causal")


@catalog.add()
class Conv2D(Conv):
    """A convolution over `(batch, height, width, channels)`."""

    rank = 2
