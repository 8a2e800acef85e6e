"""The attributes that scripts expect of whatever stands for a tensor."""

import numpy as np

import mirrored
from mirrored import layers, ops
from tests.helpers import compiled


def chain(x):
    return (x * 9).T.astype("int32").reshape(3, -1).T.reshape((2, -1)).flatten()


def test_methods_agree_with_numpy(backend, rng, tmp_path):
    x = rng.normal(size=(4, 2, 3)).astype("float32")
    inputs = mirrored.Input(batch_shape=x.shape)
    mirrored.Model(inputs, chain(inputs)).save(tmp_path / "chain.keras")
    for got in (
        chain(ops.array(x)),
        compiled(chain, x, backend=backend, count=2),
        mirrored.load_model(tmp_path / "chain.keras")(x),
    ):
        np.testing.assert_array_equal(got, chain(x))
    np.testing.assert_array_equal(mirrored.Variable(x).T, x.T)
    assert inputs.reshape(newshape=(4, 6)).shape == (4, 6)


def reductions(x):
    spread = x.clip(-1).clip(max=1).round(1).cumsum(1).std(axis=2) + x.var(-1) * x.max(2) - x.prod(2) + x.argmin(2)
    return spread + x.mean() + x.sum((0, 2)) + x.min(1, keepdims=True).argmax(-1) + (x > 0).any(2) + (x > -1).all(2)


def test_reductions_are_methods_too(backend, rng, tmp_path):
    x = rng.normal(size=(4, 2, 3)).astype("float32")
    inputs = mirrored.Input((2, 3))
    mirrored.Model(inputs, reductions(inputs)).save(tmp_path / "model.keras")
    results = reductions(mirrored.Variable(x)), compiled(reductions, x, backend=backend, count=2)
    for got in (*results, mirrored.load_model(tmp_path / "model.keras")(x)):
        np.testing.assert_allclose(got, reductions(x), atol=1e-5)


def test_known_values_become_python_numbers():
    x = ops.array([[1.25, 2.5]])
    assert (x.tolist(), x.item(1), round(x[0, 0], 1), round(x[0, 0])) == ([[1.25, 2.5]], 2.5, 1.2, 1)


def test_numpy_functions_still_give_arrays():
    x = ops.ones((2, 3))
    results = [f(x, 0) for f in (np.mean, np.argmax, np.sum, np.max, np.std, np.all, np.cumsum, np.round)]
    assert set(map(type, [*results, np.clip(x, 0, 1), np.transpose(x), np.reshape(x, 6)])) == {np.ndarray}


def test_masks_go_by_the_name_in_keras_too():
    embed = layers.Embedding(3, 2, mask_zero=True)
    assert embed(mirrored.Input((2,)))._keras_mask.shape == (None, 2)
    x = embed(np.array([[1, 0]]))
    assert x._keras_mask.tolist() == [[True, False]]
    x._keras_mask = np.array([[0, 1]])
    np.testing.assert_array_equal(layers.GlobalAveragePooling1D()(x), x[:, 1])
