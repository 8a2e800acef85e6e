"""Convolutions. Shapes are given with the channels last; `data_format="channels_first"` puts them after the batch."""

from collections.abc import Sequence
from typing import Any, ClassVar

from mirrored import ops
from mirrored.graph.tensor import Tensor
from mirrored.layers.dense import ActivationAttribute, Affine
from mirrored.layers.input_spec import InputSpec, known_size
from mirrored.layers.layer import Layer, catalog
from mirrored.layers.symbolic import PartialShape
from mirrored.ops import data_formats
from mirrored.ops.checks import keyword, positive, positives
from mirrored.variables import Variable

Sizes = int | Sequence[int]


class Sliding(Layer):
    """Base of the convolution layers: `activation(convolution + bias)` over `rank` spatial axes."""

    rank: ClassVar[int]
    activation = ActivationAttribute()
    bias: Variable | None
    _paddings: ClassVar[tuple[str, ...]] = ("valid", "same")

    def _set_window(
        self, size: Sizes, strides: Sizes, padding: str, data_format: str | None, dilation_rate: Sizes
    ) -> None:
        self.kernel_size = positives("kernel_size", size, self.rank)
        self.strides = positives("strides", strides, self.rank)
        self.padding = keyword("padding", padding, self._paddings)
        self.data_format = data_formats.standardize(data_format)
        self.dilation_rate = positives("dilation_rate", dilation_rate, self.rank)
        self.input_spec = InputSpec(ndim=self.rank + 2)

    @property
    def _window(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("strides", "padding", "data_format", "dilation_rate")}

    @property
    def _channel_axis(self) -> int:
        return data_formats.channel_axis(self.data_format)

    def _fix_channels(self, input_shape: PartialShape) -> int:
        channels = known_size(input_shape, self._channel_axis)
        self.input_spec = InputSpec(ndim=self.rank + 2, axes={self._channel_axis: channels})
        return channels

    def _convolve(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def call(self, inputs: Tensor) -> Tensor:
        y = self._convolve(ops.cast(inputs, self.compute_dtype))
        if self.bias is not None:
            y += self.bias if self._channel_axis == -1 else ops.reshape(self.bias, (-1, *[1] * self.rank))
        return self.activation(y)


class Conv(Sliding, Affine):
    """Base of the ordinary convolutions. The kernel is `(*kernel_size, channels / groups, filters)`."""

    def __init__(
        self,
        filters: int,
        kernel_size: Sizes,
        strides: Sizes = 1,
        padding: str = "valid",
        data_format: str | None = None,
        dilation_rate: Sizes = 1,
        groups: int = 1,
        activation: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        """The other arguments are `use_bias` and the initializers, regularizers and constraints, as in `Dense`."""
        super().__init__(*args, **kwargs)
        self._set_window(kernel_size, strides, padding, data_format, dilation_rate)
        self.filters, self.groups = positive("filters", filters), positive("groups", groups)
        self.activation = activation
        if self.filters % self.groups:
            raise ValueError(f"`groups` must divide `filters`, but got {groups} and {filters}.")
        if max(self.strides) > 1 and max(self.dilation_rate) > 1:
            raise ValueError(f"`strides` or `dilation_rate` must be 1, but got {strides} and {dilation_rate}.")

    def build(self, input_shape: PartialShape) -> None:
        if (channels := known_size(input_shape, self._channel_axis)) % self.groups:
            raise ValueError(f"`groups` must divide the input's channels, but got {self.groups} and {channels}.")
        self._fix_channels(input_shape)
        self._add_kernel_and_bias((*self.kernel_size, channels // self.groups, self.filters), (self.filters,))

    def _convolve(self, x: Tensor) -> Tensor:
        return ops.conv(x, self.kernel, **self._window)


@catalog.add()
class Conv1D(Conv):
    """A convolution from `(batch, steps, channels)` to `(batch, new steps, filters)`.

    The arguments are those of `Conv2D`. `padding` may also be "causal", so that no step sees a later one.
    """

    rank = 1
    _paddings = ("valid", "same", "causal")


@catalog.add()
class Conv2D(Conv):
    """A convolution from `(batch, height, width, channels)` to `(batch, new height, new width, filters)`.

    - `kernel_size`, `strides`, `dilation_rate`: an integer, or one for each spatial axis. Strides and dilation cannot
      both exceed 1.
    - `padding`: "valid" for none, or "same" for an output of size `ceil(size / stride)`.
    - `data_format`: "channels_last", or "channels_first" to put the channels after the batch.
    - `groups`: split the channels and the filters into this many groups, each convolved separately.

    The kernel is `(*kernel_size, channels / groups, filters)`.
    """

    rank = 2


@catalog.add()
class Conv3D(Conv):
    """A convolution over `(batch, depth, height, width, channels)`, with the arguments of `Conv2D`."""

    rank = 3


class ConvTranspose(Sliding, Affine):
    """Base of the transposed convolutions. The kernel is `(*kernel_size, filters, channels)`."""

    _unsupported: ClassVar = {"groups": (1,)}

    def __init__(
        self,
        filters: int,
        kernel_size: Sizes,
        strides: Sizes = 1,
        padding: str = "valid",
        output_padding: Sizes | None = None,
        data_format: str | None = None,
        dilation_rate: Sizes = 1,
        activation: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        """The other arguments are `use_bias` and the initializers, regularizers and constraints, as in `Dense`."""
        super().__init__(*args, **kwargs)
        self._set_window(kernel_size, strides, padding, data_format, dilation_rate)
        self.filters, self.output_padding = positive("filters", filters), output_padding
        self.activation = activation

    def build(self, input_shape: PartialShape) -> None:
        self._add_kernel_and_bias((*self.kernel_size, self.filters, self._fix_channels(input_shape)), (self.filters,))

    def _convolve(self, x: Tensor) -> Tensor:
        return ops.conv_transpose(x, self.kernel, output_padding=self.output_padding, **self._window)


@catalog.add()
class Conv1DTranspose(ConvTranspose):
    """A transposed convolution over `(batch, steps, channels)`, with the arguments of `Conv2DTranspose`."""

    rank = 1


@catalog.add()
class Conv2DTranspose(ConvTranspose):
    """A transposed convolution, which enlarges `(batch, height, width, channels)` by `strides`.

    With `padding="same"`, the output is `(batch, height * stride, width * stride, filters)`. `output_padding`, which
    must be less than the stride, picks among the sizes that a convolution would map to the input's. The other arguments
    are those of `Conv2D`, without `groups`. The kernel is `(*kernel_size, filters, channels)`.
    """

    rank = 2


@catalog.add()
class Conv3DTranspose(ConvTranspose):
    """A transposed convolution, which enlarges `(batch, depth, height, width, channels)` by `strides`."""

    rank = 3

    def __init__(
        self,
        filters: int,
        kernel_size: Sizes,
        strides: Sizes = 1,
        padding: str = "valid",
        data_format: str | None = None,
        output_padding: Sizes | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        """The arguments of `Conv2DTranspose`. As in Keras, `data_format` and `output_padding` have changed places."""
        super().__init__(filters, kernel_size, strides, padding, output_padding, data_format, *args, **kwargs)
