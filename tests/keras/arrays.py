"""What the tests of ops share."""

import numpy as np


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype("float32")


def assert_same(ours, theirs):
    np.testing.assert_allclose(np.array(ours), np.array(theirs), rtol=2e-5, atol=5e-6, strict=True)


IMAGE, SEQUENCE, TABLE = normal(2, 7, 8, 4), normal(2, 9, 4), normal(5, 8)
CHANCES = 1 / (1 + np.exp(-TABLE))
TIED = np.array([[2, np.nan, -1, 2, np.inf, 0, -1], [0, 0, 0, -np.inf, 3, 1, 1]], "float32")
