"""Ops on images of shape (batch, height, width, channels), or on one image without the batch axis.

With `data_format="channels_first"`, the channels come before the height.
"""

from typing import TYPE_CHECKING

from mirrored.omitted import IF_IN_KERAS, explain_omitted
from mirrored.ops.image.colors import hsv_to_rgb, rgb_to_grayscale, rgb_to_hsv
from mirrored.ops.image.filters import gaussian_blur, sobel_edges
from mirrored.ops.image.patches import extract_patches
from mirrored.ops.image.resizing import resize, scale_and_translate
from mirrored.ops.image.warping import affine_transform, elastic_transform, map_coordinates, perspective_transform

__all__ = [
    "affine_transform", "elastic_transform", "extract_patches", "gaussian_blur", "hsv_to_rgb", "map_coordinates",
    "perspective_transform", "resize", "rgb_to_grayscale", "rgb_to_hsv", "scale_and_translate", "sobel_edges",
]  # fmt: skip

if not TYPE_CHECKING:  # a type checker would take it to mean that every name exists
    __getattr__ = explain_omitted(
        __name__,
        {
            "crop_images pad_images": "Use slicing, or `ops.pad`.",
            "[a-z].*": f"{IF_IN_KERAS} Or compose it from `ops`, or apply it before `fit`.",
        },
    )
