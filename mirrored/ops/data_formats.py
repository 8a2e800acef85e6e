"""Conversions between data formats. Primitives are channels-last, so "channels_first" adds two transposes.

The compiler cancels the transposes between consecutive ops: see `compiler/transposes.py`.
"""

from mirrored import config
from mirrored.graph.shapes import transpose
from mirrored.graph.tensor import Tensor
from mirrored.ops.checks import keyword


def standardize(data_format: str | None) -> str:
    """Check a `data_format` argument. None means `config.image_data_format()`."""
    given = config.image_data_format() if data_format is None else data_format
    return keyword("data_format", given, config.DATA_FORMATS)


def channel_axis(data_format: str | None) -> int:
    """The axis of the channels, in a tensor that has a batch axis."""
    return 1 if standardize(data_format) == "channels_first" else -1


def to_channels_last(x: Tensor, data_format: str | None, batch_axes: int = 1) -> Tensor:
    if standardize(data_format) == "channels_last":
        return x
    return transpose(x, (*range(batch_axes), *range(batch_axes + 1, x.ndim), batch_axes))


def from_channels_last(x: Tensor, data_format: str | None, batch_axes: int = 1) -> Tensor:
    if standardize(data_format) == "channels_last":
        return x
    return transpose(x, (*range(batch_axes), x.ndim - 1, *range(batch_axes, x.ndim - 1)))
