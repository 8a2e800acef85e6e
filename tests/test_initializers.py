import numpy as np
import pytest

from mirrored import constraints, initializers, random, regularizers, seeds
from mirrored.variables import Variable, autocast


def test_seeds():
    first, second = initializers.HeNormal(), initializers.HeNormal()
    np.testing.assert_array_equal(first((3, 4)), first((3, 4)))
    assert not np.array_equal(first((3, 4)), second((3, 4)))
    seeds.set_random_seed(0)
    np.testing.assert_array_equal(initializers.HeNormal()((3, 4)), first((3, 4)))
    moving = initializers.HeNormal(random.SeedGenerator(1))
    assert not np.array_equal(moving((3, 4)), moving((3, 4)))


@pytest.mark.parametrize("shape", [(3, 8), (2, 4, 3)])
def test_orthogonal(shape):
    matrix = initializers.Orthogonal(2)(shape).numpy().reshape(-1, shape[-1])
    np.testing.assert_allclose(np.linalg.svd(matrix, compute_uv=False), [2, 2, 2], rtol=1e-5)


def test_fans_along_named_axes():
    values = initializers.LecunUniform(input_axes=[0], output_axes=[1, 2])((12, 50, 40)).numpy()
    assert np.abs(values).max() == pytest.approx(0.5, rel=1e-3)


def test_an_array_survives_its_config(rng):
    values = rng.normal(size=(2, 3))
    again = initializers.deserialize(initializers.serialize(initializers.Constant(values)))
    np.testing.assert_array_equal(again((2, 3), "float64"), values, strict=True)


@pytest.mark.parametrize("module", [initializers, regularizers, constraints])
def test_get(module):
    assert module.get(None) is None
    with pytest.raises(ValueError, match=r"Unknown \w+ 'nothing'"):
        module.get("nothing")
    with pytest.raises(ValueError, match=r"callable.* got 0\.1"):
        module.get(0.1)


def test_penalties_skip_half_precision():
    with autocast("float16"):
        assert float(regularizers.L2(1)(Variable([1e5]))) == pytest.approx(1e10)
