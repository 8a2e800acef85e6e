"""Attention in blocks of queries gives what attention in one piece does, in memory that is linear in the length."""

import pickle
from functools import partial

import numpy as np
import pytest

import mirrored
from mirrored import GradientTape, layers, ops, random
from mirrored.graph import attention
from mirrored.graph.tensor import constant
from tests.backends.kernel_cases import with_gradients
from tests.backends.test_cuda_kernels import assert_close
from tests.helpers import compiled, program_of, replicas

BATCH, QUERIES, KEYS, HEADS = 3, 19, 11, 4


@pytest.fixture
def blocks(monkeypatch):
    """Call it to make even these sequences count as long. Their third block is then partly padding."""

    def shorten():
        monkeypatch.setattr(attention, "_LONGEST_WHOLE", 4)
        monkeypatch.setattr(attention, "_BLOCK_QUERIES", 8)

    return shorten


def heads(rng, dtype="float64", key_heads=HEADS):
    shapes = (QUERIES, HEADS, 6), (KEYS, key_heads, 6), (KEYS, key_heads, 5)
    return [rng.normal(size=(BATCH, *shape)).astype(dtype) for shape in shapes]


def by_definition(q, k, v, bias=0.0, mask=True, is_causal=False, attn_logits_soft_cap=None):
    k, v = (np.repeat(x, q.shape[2] // x.shape[2], 2) for x in (k, v))
    scores, cap = np.einsum("bqhd,bkhd->bhqk", q, k) / np.sqrt(q.shape[3]), attn_logits_soft_cap
    scores = (cap * np.tanh(scores / cap) if cap else scores) + bias
    visible = mask & (np.tri(QUERIES, KEYS, dtype=bool) | (not is_causal))
    powers = np.exp(scores - scores.max(-1, keepdims=True)) * visible
    return np.einsum("bhqk,bkhd->bqhd", powers / np.maximum(powers.sum(-1, keepdims=True), 1e-300), v)


@pytest.mark.parametrize(
    ("key_heads", "mask_shape", "bias_shape", "options"),
    [
        (4, None, None, {"is_causal": True}),
        (2, (BATCH, 1, 1, KEYS), (HEADS, QUERIES, KEYS), {}),
        (1, (QUERIES, KEYS), (BATCH, 1, 1, KEYS), {"is_causal": True, "attn_logits_soft_cap": 1.5}),
        (4, (BATCH, HEADS, QUERIES, 1), None, {}),
    ],
)
def test_blocks_match_the_definition_and_its_gradients(
    backend, blocks, rng, key_heads, mask_shape, bias_shape, options
):
    arrays = heads(rng, key_heads=key_heads)
    options = options | ({"mask": rng.random(mask_shape) < 0.6} if mask_shape else {})
    bias = [rng.normal(size=bias_shape)] if bias_shape else []

    def attend(*qkv):
        return with_gradients(partial(ops.dot_product_attention, **options))(*qkv, *(qkv[0].sum() * 0 + b for b in own))

    own = [constant(b, "float64") for b in bias]
    whole = compiled(attend, *arrays)
    assert_close(whole[0], by_definition(*arrays, *bias, **options))
    assert len(whole[1]) == 3 + len(bias)
    products = sum(i.op == "matmul" for i in program_of(attend, *arrays).instructions)
    blocks()
    assert sum(i.op == "matmul" for i in program_of(attend, *arrays).instructions) == 3 * (products + 1)
    for count in (1, 2):
        assert_close(compiled(attend, *arrays, backend=backend, count=count), whole)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_dropout_has_the_masks_of_random_dropout_in_any_blocks_and_on_any_replicas(backend, blocks, rng, dtype):
    arrays, key = heads(rng, dtype), constant(7, "int64")

    def by_hand(q, k, v):
        weights = random.dropout(attention.attention_and_weights(q, k, v, 0.4)[1], 0.3, seed=key)
        return ops.einsum("bhqk,bkhd->bqhd", weights, v)

    built_in = with_gradients(partial(attention.attention, scale=0.4, dropout=0.3, random_key=key))
    wanted = compiled(with_gradients(by_hand), *arrays)
    assert_close(compiled(built_in, *arrays, backend=backend, count=2), wanted)
    blocks()
    assert_close(compiled(built_in, *arrays, backend=backend, count=4), wanted)


def test_a_bias_that_swamps_a_whole_row_still_gives_weights_that_add_up_to_one(blocks, rng):
    bias = np.where(np.arange(QUERIES)[:, None] % 2, -1e9, np.zeros(KEYS)).astype("float32")
    attend, arrays = with_gradients(partial(ops.dot_product_attention, bias=bias)), heads(rng, "float32")
    whole = compiled(attend, *arrays)
    blocks()
    assert_close(compiled(attend, *arrays), whole)


def test_blocks_have_a_second_derivative_and_run_inside_a_loop(blocks, rng):
    def slope(q, k, v):
        with GradientTape() as tape:
            y = ops.fori_loop(0, 2, lambda _, x: ops.dot_product_attention(x, k, k, is_causal=True), q)
        return tape.gradient(y, q, q)

    arrays = heads(rng)
    whole = compiled(with_gradients(slope), *arrays)
    blocks()
    assert_close(compiled(with_gradients(slope), *arrays), whole)


def padded_model(make_layer, length):
    tokens = mirrored.Input((length,), dtype="int32")
    x = layers.Embedding(9, 8, mask_zero=True)(tokens)
    model = mirrored.Model(tokens, layers.Dense(1)(ops.mean(make_layer()(x, x, use_causal_mask=True), 1)))
    model.compile(mirrored.optimizers.SGD(0.5), "mse")
    return model


@pytest.mark.parametrize(
    "make_layer",
    [
        partial(layers.MultiHeadAttention, 2, 4),
        partial(layers.GroupQueryAttention, 4, 4, 2, dropout=0.2, sliding_window=5),
    ],
)
def test_layers_train_alike_in_blocks(backend, blocks, rng, make_layer):
    x, y = rng.integers(0, 3, (5, QUERIES)), rng.normal(size=(5, 1))

    def trained(count):
        mirrored.utils.set_random_seed(0)
        with replicas(backend, count):
            model = padded_model(make_layer, QUERIES)
        model.fit(x, y, batch_size=5, epochs=3, verbose=0)
        return np.concatenate([weight.ravel() for weight in model.get_weights()])

    whole = trained(1)
    blocks()
    assert_close(trained(2), whole)


def test_memory_is_linear_in_the_length():
    make_layer = partial(layers.MultiHeadAttention, 2, 4, dropout=0.1)
    short, long = (padded_model(make_layer, n).plan(batch_size=4).temporary_bytes for n in (2048, 8192))
    assert short < 4 * 2 * 2048**2 * 4  # the weights in float32
    assert long < 4.1 * short


def test_a_mask_or_a_bias_of_another_shape_is_refused(rng):
    for name in ("mask", "bias"):
        with pytest.raises(ValueError, match=rf"{name} must broadcast to .* \(3, 4, 19, 11\), .* \(1, 1, 11, 19\)"):
            ops.dot_product_attention(*heads(rng), **{name: np.ones((KEYS, QUERIES))})


def test_a_layer_that_was_pickled_with_no_window_still_runs(rng):
    layer, x = layers.MultiHeadAttention(2, 4), rng.normal(size=(2, 3, 4))
    wanted = layer(x, x).numpy()
    del layer.sliding_window
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(layer))(x, x).numpy(), wanted)
