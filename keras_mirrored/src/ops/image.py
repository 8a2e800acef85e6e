"""Ops on images."""

from typing import Any

from keras_mirrored.src.ops.promotion import adapt_all, adapted, same
from keras_mirrored.src.random import first_key
from mirrored.graph.tensor import Tensor
from mirrored.ops import image
from mirrored.ops.image.warping import homography

globals().update(
    adapt_all("affine_transform gaussian_blur hsv_to_rgb map_coordinates perspective_transform", module=image),
    **adapt_all("resize rgb_to_grayscale rgb_to_hsv scale_and_translate sobel_edges", module=image),
)

compute_homography_matrix = homography


def elastic_transform(images: Any, seed: Any = None, **options: Any) -> Tensor:
    return adapted(image.elastic_transform, 1, same)(images, seed=first_key(seed), **options)
