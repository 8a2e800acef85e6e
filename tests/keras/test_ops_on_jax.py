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
]


@pytest.mark.parametrize("call", CALLS, ids=lambda call: call[0])
def test_ops(call):
    name, *arguments = call
    expected = jax.jit(lambda: getattr(keras.ops, name)(*arguments))()
    for ours, theirs in zip(tree.flatten(getattr(ops, name)(*arguments)), jax.tree.leaves(expected), strict=True):
        assert_same(ours, theirs)
