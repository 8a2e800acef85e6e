"""The geometry that convolutions and pools share."""

from dataclasses import dataclass

Pair = tuple[int, int]


@dataclass(frozen=True)
class Window:
    """How a window of `size` slides over an `image`. Each field is (height, width)."""

    image: Pair
    size: Pair
    strides: Pair
    dilation: Pair
    before: Pair  # padding
    after: Pair

    @staticmethod
    def over(image: Pair, size: Pair, strides: Pair, padding: str, dilation: Pair = (1, 1)) -> "Window":
        """The window for Keras's `padding`: "valid", "same" or "causal"."""
        if padding not in ("valid", "same", "causal"):
            raise ValueError(f"padding must be 'valid', 'same' or 'causal', but got {padding!r}.")
        rows, columns = (_padding(*axis, padding) for axis in zip(image, size, strides, dilation, strict=True))
        window = Window(image, size, strides, dilation, (rows[0], columns[0]), (rows[1], columns[1]))
        if min(window.result) < 1:
            raise ValueError(
                f"A window of size {size} and dilation {dilation} does not fit in an input of size {image}. "
                "Use padding='same', a smaller window or a larger input."
            )
        return window

    @property
    def result(self) -> Pair:
        """How many positions the window takes."""
        rows, columns = (
            (self.padded[i] - self.dilation[i] * (self.size[i] - 1) - 1) // self.strides[i] + 1 for i in (0, 1)
        )
        return rows, columns

    @property
    def padded(self) -> Pair:
        return self.before[0] + self.image[0] + self.after[0], self.before[1] + self.image[1] + self.after[1]


def _padding(length: int, size: int, stride: int, dilation: int, padding: str) -> Pair:
    reach = (size - 1) * dilation
    if padding == "same":
        total = max((length - 1) // stride * stride + reach + 1 - length, 0)
        return total // 2, total - total // 2
    return (reach if padding == "causal" else 0), 0
