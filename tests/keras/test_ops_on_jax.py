"""The calls that Keras's NumPy back end refuses, or answers differently from its others."""

import numpy as np
import pytest

from mirrored import ops, tree
from tests.keras.arrays import CHANCES, IMAGE, TABLE, TIED, assert_same, normal

keras = pytest.importorskip("keras")
jax = pytest.importorskip("jax")

Q, K, V = normal(2, 5, 4, 8), normal(2, 6, 2, 8), normal(2, 6, 2, 8)[::-1]
CALLS = [
    ("dot_product_attention", Q, K, V),
    ("dot_product_attention", Q, K, V, None, None, 0.3, True),
    (
        "dot_product_attention",
        Q,
        K,
        V,
        normal(2, 4, 5, 6),
        (normal(2, 1, 5, 6) > 0) | (np.arange(6) == 0),
        None,
        True,
    ),
    ("binary_crossentropy", CHANCES[::-1], 30 * TABLE, True),
    ("slice", IMAGE, (1, 2, 0, 1), (1, 3, -1, 2)),
    ("slice_update", TABLE, (1, 6), CHANCES[:2, :3]),
    ("segment_sum", TABLE, np.array([2, 0, -1, 2, 7]), 3),
    ("top_k", TIED, 5),
    ("ctc_loss", np.array([[1, 1, 3], [2, 0, 0]]), IMAGE[:, 0], np.array([3, 1]), np.array([8, 5])),
    ("ctc_loss", np.array([[1, 0], [2, 0]]), IMAGE[:, 0], np.array([2, 0]), np.array([2, 5]), 3),
    ("adaptive_average_pool", IMAGE, (3, 5)),
    ("adaptive_max_pool", IMAGE, 3, "channels_first"),
    ("depth_to_space", IMAGE, 2),
    ("space_to_depth", IMAGE, 2, "channels_first"),
    ("unfold", IMAGE, (3, 2), (1, 2), 1, (2, 1)),
    ("fold", normal(2, 12, 12), (7, 4), (3, 2), (1, 2), 1, (3, 1)),
    ("cdist", IMAGE, IMAGE[0]),
]


@pytest.mark.parametrize("call", CALLS, ids=lambda call: call[0])
def test_ops(call):
    name, *arguments = call
    expected = jax.jit(lambda: getattr(keras.ops, name)(*arguments))()
    for ours, theirs in zip(tree.flatten(getattr(ops, name)(*arguments)), jax.tree.leaves(expected), strict=True):
        assert_same(ours, theirs)


RGB = CHANCES[:4, :6].reshape(1, 2, 4, 3)
CORNERS = np.array([[0, 0], [7, 0], [0, 6], [7, 6]], "float32")
IMAGE_CALLS = [
    ("rgb_to_hsv", RGB),
    ("hsv_to_rgb", RGB[0].T, "channels_first"),
    ("gaussian_blur", IMAGE, (3, 4), (0.7, 2.0)),
    ("sobel_edges", IMAGE),
    ("perspective_transform", IMAGE, CORNERS, CORNERS + normal(4, 2), "bilinear", 0.5),
    ("map_coordinates", TABLE, 4 * normal(2, 9), 1, "reflect"),
    ("map_coordinates", IMAGE[0], 4 * normal(3, 2, 9), 0, "constant", 2.0),
    ("scale_and_translate", IMAGE, (2, 5, 9, 4), (0.6, 1.4), (1.0, -0.5), (1, 2), "cubic"),
]


@pytest.mark.parametrize("call", IMAGE_CALLS, ids=lambda call: call[0])
def test_image_ops(call):
    name, *arguments = call
    expected = jax.jit(lambda: getattr(keras.ops.image, name)(*arguments))()
    assert_same(getattr(ops.image, name)(*arguments), expected)


def test_an_elastic_transform_moves_pixels_by_alpha():
    assert_same(ops.image.elastic_transform(IMAGE, 0.0, 1.0, seed=1), IMAGE)
    moved = np.array(ops.image.elastic_transform(IMAGE, 5.0, 1.0, "nearest", seed=1))
    assert np.isin(moved, IMAGE).all()
    assert (moved != IMAGE).mean() > 0.5
