"""Ids stay exact, small integers do not wrap, and normalization sees its inputs before they are rounded."""

import numpy as np
import pandas as pd
import pytest

import mirrored
from mirrored import Input, Sequential, mixed_precision, ops
from mirrored import layers as L
from tests.helpers import compiled, replicas

TOKENS = np.array([[2049, 4097], [257, 3]])


class Wrapped(L.Layer):
    def __init__(self, embedding):
        super().__init__()
        self.embedding = embedding

    def call(self, x):
        return self.embedding(x[:, :2])


class Casts(L.Layer):
    def call(self, x):
        return ops.cast(x, "int32")


class Subclassed(mirrored.Model):
    def __init__(self, embedding):
        super().__init__()
        self.flatten, self.embedding = L.Flatten(), embedding

    def call(self, x):
        return self.embedding(self.flatten(x))


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
@pytest.mark.parametrize(
    "make",
    [
        lambda e: Sequential([Input((2,)), L.Flatten(), e]),
        lambda e: Sequential([Input((2,)), L.Reshape((2, 1)), L.Cropping1D(0), L.Lambda(lambda x: x[..., 0]), e]),
        lambda e: Sequential([Input((2,)), Casts(), e]),
        lambda e: Sequential([Input((2,)), Wrapped(e)]),
        lambda e: Sequential([Input((2, 1)), L.TimeDistributed(Sequential([L.Reshape(()), e]))]),
        lambda e: mirrored.Model(x := Input((2,)), e(L.Concatenate()([x[:, :1], x[:, 1:]]))),
        Subclassed,
    ],
)
def test_tokens_reach_their_own_rows(make, policy, backend):
    mixed_precision.set_global_policy(policy)
    model = make(L.Embedding(5000, 1, weights=np.arange(5000)[:, None] % 16))
    with replicas(backend, 2):
        for x in (TOKENS, TOKENS.astype(float)):
            np.testing.assert_array_equal(model.predict(x, verbose=0)[..., 0], TOKENS % 16)
    np.testing.assert_array_equal(np.float32(model(x))[..., 0], TOKENS % 16)


def test_categories_reach_their_own_columns():
    mixed_precision.set_global_policy("mixed_float16")
    model = Sequential([Input((2,)), L.Flatten(), L.CategoryEncoding(5000, "one_hot")])
    np.testing.assert_array_equal(model.predict(TOKENS, verbose=0).argmax(-1), TOKENS)


def test_tokens_that_may_have_been_rounded_are_refused():
    mixed_precision.set_global_policy("mixed_float16")
    rounded = L.Flatten()(TOKENS.astype("float32"))
    assert rounded.dtype == "float16"
    with pytest.raises(ValueError, match="got 4096 as float16"):
        L.Embedding(5000, 1)(rounded)


@pytest.mark.parametrize("dtype", [None, "int32", "int64", "float64"])
@pytest.mark.parametrize("form", [np.array, np.float64, lambda x: pd.DataFrame(x, dtype=float)])
def test_large_ids_are_found(form, dtype, backend):
    ids = [[20_000_001], [20_000_000], [20_000_002]]
    lookup = L.IntegerLookup(vocabulary=[20_000_001, 20_000_002])
    model = Sequential([Input((1,), dtype=dtype), L.Flatten(), lookup])
    with replicas(backend, 2):
        results = [lookup(form(ids)), model(form(ids)), model.predict(form(ids), verbose=0)]
    assert [y.tolist() for y in results] == [[[1], [0], [2]]] * 3


def test_ids_beyond_float64():
    ids = np.array([[2**62], [2**62 + 1]])
    model = Sequential([Input((1,)), L.IntegerLookup(vocabulary=ids[:, 0])])
    assert model.predict(ids, verbose=0).tolist() == [[1], [2]]
    with pytest.raises(ValueError, match="as float64"):
        model.predict(ids.astype(float), verbose=0)
    with pytest.raises(ValueError, match="widest integers"):
        Sequential([L.Dense(1)]).predict(np.array([[2**63]], "uint64"), verbose=0)


@pytest.mark.parametrize(("dtype", "value"), [("int32", 2**32 + 1), ("uint8", 300), ("uint8", -1.0)])
def test_an_input_refuses_what_would_wrap(dtype, value, backend):
    model = Sequential([Input((1,), dtype=dtype, name="n"), L.Identity()])
    with replicas(backend, 2), pytest.raises(ValueError, match=f"'n' has the dtype {dtype}, which cannot hold"):
        model.predict(np.array([[1], [value]]), verbose=0)
    assert model.predict(np.array([[-0.3], [255.4]]), verbose=0).tolist() == [[0], [255]]


@pytest.mark.parametrize(
    "function",
    [
        lambda xp, a: xp.matmul(a, a.T),
        lambda xp, a: xp.dot(a, a.T),
        lambda xp, a: xp.outer(a, a),
        lambda xp, a: xp.tensordot(a, a, (0, 0)),
        lambda xp, a: xp.einsum("ij,kj->ik", a, a),
        lambda xp, a: xp.einsum("ij,ij->ij", a, a),
        lambda xp, a: xp.einsum("ij,kl->ik", a, a),
        lambda xp, a: xp.round(a, -1),
    ],
)
@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16"])
def test_products_of_small_integers_do_not_wrap(function, dtype, rng, backend):
    a = rng.integers(np.iinfo(dtype).min // 2, np.iinfo(dtype).max // 2, (4, 2)).astype(dtype)
    got = compiled(lambda x: function(ops, x), a, backend=backend, count=2)
    np.testing.assert_array_equal(got, function(np, a.astype("int64")))


def test_sums_of_small_integers_do_not_wrap():
    x = np.full((2, 1), 200, "uint8")
    merged = [layer([x, x + 50])[0, 0].item() for layer in (L.Add(), L.Subtract(), L.Multiply(), L.Average())]
    assert merged == [450, -50, 50_000, 225]
    assert ops.segment_sum(x, [0, 0], 1).item() == 400


def test_large_integers_do_not_pass_through_float32():
    x = np.array([2**30 + 1, 2**30 + 3, -1_000_000_025, 1_000_000_015], "int32")
    assert ops.floor(x).tolist() == ops.ceil(x).tolist() == x.tolist()
    assert ops.round(x, -1).tolist() == [round(int(n), -1) for n in x]
    assert ops.var(x[:2]).item() == ops.std(x[:2]).item() == ops.moments(x[:2], 0)[1].item() == 1
    assert not ops.isclose(x[0], x[1:2], rtol=0)
    assert ops.arange(2**31, 2**31 + 2).tolist() == [2**31, 2**31 + 1]
    assert ops.segment_sum(np.ones(2), np.array([0, 2**32]), 1).item() == 1
    assert mirrored.metrics.Accuracy()(x[:2], x[[0, 0]]).item() == 0.5
    assert mirrored.metrics.SparseTopKCategoricalAccuracy(1, from_sorted_ids=True)(x[:1], x[None, 1:]).item() == 0
    with pytest.raises(ValueError, match="wider `dtype`"):
        mirrored.random.randint((1,), 0, 2**40)


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
@pytest.mark.parametrize("row", [[70000, 1, 2, 3], [5001, 5002, 5003, 5004]])
@pytest.mark.parametrize(
    "make",
    [
        L.LayerNormalization,
        L.RMSNormalization,
        L.UnitNormalization,
        lambda **kwargs: L.GroupNormalization(1, **kwargs),
        lambda **kwargs: L.BatchNormalization(axis=1, **kwargs),
    ],
)
def test_normalization_rounds_only_its_result(make, row, policy, backend):
    x = np.array([[row], [row]], "float32")
    half = compiled(lambda x: make(dtype=policy)(x, training=True), x, backend=backend, count=2)
    assert half.dtype.name == policy.removeprefix("mixed_")
    np.testing.assert_allclose(np.float32(half), make()(x, training=True), atol=1e-2)


def test_summaries_of_large_halves_stay_finite():
    x = np.array([[60000, -60000]], "float16")
    np.testing.assert_array_equal(L.Average(dtype="mixed_float16")([x, x]), x)
    assert np.isfinite(ops.moments(x, 1)[1])
