"""The geometry that convolutions and pools share."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

Sizes = tuple[int, ...]
# The fields of a window, along an axis on which it does nothing.
_FLAT = {"image": 1, "size": 1, "strides": 1, "dilation": 1, "before": 0, "after": 0}


@dataclass(frozen=True)
class Window:
    """How a window of `size` slides over an `image`. Each field is (height, width), or (depth, height, width)."""

    image: Sizes
    size: Sizes
    strides: Sizes
    dilation: Sizes
    before: Sizes  # padding
    after: Sizes
    # The rule that gave the padding, by which an exported model pads images of other sizes.
    padding: str = field(default="explicit", compare=False, repr=False)

    @staticmethod
    def over(image: Sizes, size: Sizes, strides: Sizes, padding: str, dilation: Sizes | None = None) -> "Window":
        """The window for Keras's `padding`: "valid", "same" or "causal"."""
        if padding not in ("valid", "same", "causal"):
            raise ValueError(f"padding must be 'valid', 'same' or 'causal', but got {padding!r}.")
        dilation = dilation or (1,) * len(image)
        axes = zip(image, size, strides, dilation, strict=True)
        before, after = zip(*(_padding(*axis, padding) for axis in axes), strict=True)
        window = Window(image, size, strides, dilation, before, after, padding)
        if min(window.result) < 1:
            raise ValueError(
                f"A window of size {size} and dilation {dilation} does not fit in an input of size {image}. "
                "Use padding='same', a smaller window or a larger input."
            )
        return window

    @property
    def rank(self) -> int:
        return len(self.image)

    @property
    def result(self) -> Sizes:
        """How many positions the window takes."""
        axes = zip(self.padded, self.size, self.strides, self.dilation, strict=True)
        return tuple((length - dilation * (size - 1) - 1) // stride + 1 for length, size, stride, dilation in axes)

    @property
    def padded(self) -> Sizes:
        return tuple(map(sum, zip(self.before, self.image, self.after, strict=True)))

    @property
    def plane(self) -> "Window":
        """The part of a 3-D window that slides over one plane of the volume."""
        return self._changed(lambda name: getattr(self, name)[1:])

    @property
    def in_volume(self) -> "Window":
        """The same window with three axes: an image is a volume of one plane."""
        return self if self.rank == 3 else self._changed(lambda name: (_FLAT[name], *getattr(self, name)))

    def _changed(self, new: Callable[[str], Any]) -> "Window":
        return replace(self, **{name: new(name) for name in _FLAT})


def _padding(length: int, size: int, stride: int, dilation: int, padding: str) -> tuple[int, int]:
    reach = (size - 1) * dilation
    if padding == "same":
        total = max((length - 1) // stride * stride + reach + 1 - length, 0)
        return total // 2, total - total // 2
    return (reach if padding == "causal" else 0), 0
