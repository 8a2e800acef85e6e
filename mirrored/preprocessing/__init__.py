"""Older names for some of `mirrored.utils`, which many Keras scripts still use."""

from mirrored.omitted import explain_omitted
from mirrored.preprocessing import image, sequence
from mirrored.utils import image_dataset_from_directory, text_dataset_from_directory, timeseries_dataset_from_array

__all__ = [
    "image",
    "image_dataset_from_directory",
    "sequence",
    "text_dataset_from_directory",
    "timeseries_dataset_from_array",
]

__getattr__ = explain_omitted(
    __name__,
    {
        "text": "Use `layers.TextVectorization`, which splits, numbers and pads text.",
    },
)
