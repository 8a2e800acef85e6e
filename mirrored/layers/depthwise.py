"""Convolutions that filter each channel on its own."""

from typing import Any, ClassVar

from mirrored import ops
from mirrored.graph.tensor import Tensor
from mirrored.layers.convolution import Sizes, Sliding
from mirrored.layers.layer import catalog
from mirrored.layers.symbolic import PartialShape
from mirrored.ops.checks import positive


class DepthwiseConv(Sliding):
    """Base of the depthwise convolutions. The kernel is `(*kernel_size, channels, depth_multiplier)`."""

    _unsupported: ClassVar = {"groups": (1,)}

    def __init__(
        self,
        kernel_size: Sizes,
        strides: Sizes = 1,
        padding: str = "valid",
        depth_multiplier: int = 1,
        data_format: str | None = None,
        dilation_rate: Sizes = 1,
        activation: Any = None,
        use_bias: bool = True,
        depthwise_initializer: Any = "glorot_uniform",
        bias_initializer: Any = "zeros",
        depthwise_regularizer: Any = None,
        bias_regularizer: Any = None,
        activity_regularizer: Any = None,
        depthwise_constraint: Any = None,
        bias_constraint: Any = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(activity_regularizer=activity_regularizer, **kwargs)
        self._set_window(kernel_size, strides, padding, data_format, dilation_rate)
        self.depth_multiplier = positive("depth_multiplier", depth_multiplier)
        self.activation, self.use_bias = activation, use_bias
        self._configure("depthwise", depthwise_initializer, depthwise_regularizer, depthwise_constraint)
        self._configure("bias", bias_initializer, bias_regularizer, bias_constraint)

    def build(self, input_shape: PartialShape) -> None:
        channels, copies = self._fix_channels(input_shape), self.depth_multiplier
        self.kernel = self._add_configured("depthwise", (*self.kernel_size, channels, copies), name="kernel")
        self.bias = self._add_configured("bias", (channels * copies,)) if self.use_bias else None

    def _convolve(self, x: Tensor) -> Tensor:
        return ops.depthwise_conv(x, self.kernel, **self._window)


@catalog.add()
class DepthwiseConv1D(DepthwiseConv):
    """Convolves each channel of `(batch, steps, channels)` separately, like `DepthwiseConv2D`."""

    rank = 1


@catalog.add()
class DepthwiseConv2D(DepthwiseConv):
    """Convolves each channel of `(batch, height, width, channels)` with `depth_multiplier` filters of its own.

    The output has `channels * depth_multiplier` channels, with those of one input channel adjacent. The window's
    arguments are those of `Conv2D`.
    """

    rank = 2


class SeparableConv(Sliding):
    """A depthwise convolution, then a pointwise one that mixes its channels into `filters`."""

    _unsupported: ClassVar = {"groups": (1,)}

    def __init__(
        self,
        filters: int,
        kernel_size: Sizes,
        strides: Sizes = 1,
        padding: str = "valid",
        data_format: str | None = None,
        dilation_rate: Sizes = 1,
        depth_multiplier: int = 1,
        activation: Any = None,
        use_bias: bool = True,
        depthwise_initializer: Any = "glorot_uniform",
        pointwise_initializer: Any = "glorot_uniform",
        bias_initializer: Any = "zeros",
        depthwise_regularizer: Any = None,
        pointwise_regularizer: Any = None,
        bias_regularizer: Any = None,
        activity_regularizer: Any = None,
        depthwise_constraint: Any = None,
        pointwise_constraint: Any = None,
        bias_constraint: Any = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(activity_regularizer=activity_regularizer, **kwargs)
        self._set_window(kernel_size, strides, padding, data_format, dilation_rate)
        self.filters = positive("filters", filters)
        self.depth_multiplier = positive("depth_multiplier", depth_multiplier)
        self.activation, self.use_bias = activation, use_bias
        self._configure("depthwise", depthwise_initializer, depthwise_regularizer, depthwise_constraint)
        self._configure("pointwise", pointwise_initializer, pointwise_regularizer, pointwise_constraint)
        self._configure("bias", bias_initializer, bias_regularizer, bias_constraint)

    def build(self, input_shape: PartialShape) -> None:
        channels, copies = self._fix_channels(input_shape), self.depth_multiplier
        depthwise, pointwise = (
            (*self.kernel_size, channels, copies),
            (*[1] * self.rank, channels * copies, self.filters),
        )
        self.depthwise_kernel = self._add_configured("depthwise", depthwise, name="depthwise_kernel")
        self.pointwise_kernel = self._add_configured("pointwise", pointwise, name="pointwise_kernel")
        self.bias = self._add_configured("bias", (self.filters,)) if self.use_bias else None

    def _convolve(self, x: Tensor) -> Tensor:
        return ops.separable_conv(x, self.depthwise_kernel, self.pointwise_kernel, **self._window)


@catalog.add()
class SeparableConv1D(SeparableConv):
    """A `DepthwiseConv1D` over `(batch, steps, channels)`, then a 1-wide convolution to `filters` channels."""

    rank = 1


@catalog.add()
class SeparableConv2D(SeparableConv):
    """A `DepthwiseConv2D` over `(batch, height, width, channels)`, then a 1x1 convolution to `filters` channels."""

    rank = 2
