"""Patterns in a forward pass. The reference is the same code outside a step, where the chain rule does it all."""

from collections import Counter

import numpy as np
import pytest

import mirrored
from mirrored import GradientTape, ops, random
from mirrored.compiler import pipeline
from mirrored.compiler.recognition.views import without_needless_transposes
from mirrored.graph import attention
from mirrored.graph.subgraph import Subgraph
from mirrored.graph.trace import Trace, tracing
from mirrored.variables import Variable
from tests.helpers import compiled

BATCH, STEPS, HEADS, SIZE = 3, 7, 4, 2
PRESENT = np.arange(STEPS) < np.array([[7], [4], [0]])  # a full row, a padded one and an empty one


@pytest.fixture
def traced(monkeypatch):
    """The nodes of the last step that was compiled, before any pass. Even short attention is a primitive."""
    nodes = []

    def observe(graph, stage):
        if stage == "optimize_control_flow":
            nodes[:] = graph.nodes

    monkeypatch.setattr(pipeline, "observers", [*pipeline.observers, observe])
    monkeypatch.setattr(attention, "_LONGEST_WHOLE", 4)
    monkeypatch.setattr(attention, "_BLOCK_QUERIES", 4)
    return nodes


def named(nodes, name):
    return [node for node in nodes if node.op.name == name]


def with_gradients(function, weights=()):
    def run(*arrays):
        xs = [ops.convert_to_tensor(x) for x in arrays]
        with GradientTape() as tape:
            y = function(*xs)
            loss = ops.sum(ops.sin(ops.cast(y, "float32")))
        return [y, *tape.gradient(loss, [*(x for x in xs if "float" in x.dtype), *weights])]

    return run


def assert_as_written(run, *arrays, backend="cpu", count=2, tolerance=2e-5):
    for found, expected in zip(compiled(run, *arrays, backend=backend, count=count), run(*arrays), strict=True):
        assert (found is None) == (expected is None)
        if found is not None:
            assert found.dtype == expected.dtype
            np.testing.assert_allclose(found, expected, rtol=tolerance, atol=tolerance)


def draw(rng, *shape):
    return rng.normal(size=shape).astype("float32")


# Attention


def products(q, k):
    return ops.einsum("bqhd,bkhd->bhqk", q, k)


def combined(weights, v):
    return ops.einsum("bhqk,bkhd->bqhd", weights, v)


def causal(present):
    steps = ops.arange(STEPS, dtype="float32")
    past = ops.broadcast_to(ops.expand_dims(steps[:, None] >= steps, 0), (BATCH, STEPS, STEPS))
    return (ops.minimum(ops.cast(present[:, None], "int32"), past) > 0)[:, None]


def like_keras(q, k, v, present):
    ones = ops.ones((1, STEPS, STEPS), "int32")
    mask = (present[:, :, None] & present[:, None] & (ops.cumsum(ones, -2) >= ops.cumsum(ones, -1)))[:, None]
    weights = ops.softmax(ops.where(mask, ops.einsum("aecd,abcd->acbe", k, q * 0.7), -1e9))
    return combined(random.dropout(ops.where(mask, weights, 0), 0.3, seed=1), v)


def like_gemma(q, k, v, present):
    groups = ops.reshape(q * 0.5, (BATCH, STEPS, 2, 2, SIZE))
    scores = ops.tanh(ops.einsum("btkgh,bskh->bkgts", groups, k[:, :, :2]) / 2) * 2
    weights = ops.softmax(ops.where(causal(present)[:, None], scores, -1e9))
    return ops.einsum("bkgts,bskh->btkgh", weights, v[:, :, :2])


def like_a_tutorial(q, k, v, present):
    q, k, v = (ops.transpose(x, (0, 2, 1, 3)) for x in (q, k, v))
    bias = ops.sum(v, -1)[:, :, None] - 3 * ops.cast(present, "float32")[:, None, None]
    return ops.softmax((q @ ops.swapaxes(k, -1, -2) + bias) / 2) @ v


def with_one_head(q, k, v, present):
    scores = ops.where(~present[:, None, :5], -1e9, ops.einsum("bqd,bkd->bqk", q[:, :, 0], k[:, :5, 0]))
    return ops.softmax(scores) @ v[:, :5, 0]


@pytest.mark.parametrize(
    ("function", "is_causal"),
    [(like_keras, True), (like_gemma, True), (like_a_tutorial, False), (with_one_head, False)],
)
def test_attention_becomes_the_primitive(function, is_causal, traced, rng, backend):
    arrays = *draw(rng, 3, BATCH, STEPS, HEADS, SIZE), PRESENT
    for run in (lambda *xs: [function(*map(ops.convert_to_tensor, xs))], with_gradients(function)):
        assert_as_written(run, *arrays, backend=backend)
        (node,) = named(traced, "attention")
        assert node.attrs["causal"] == is_causal
        assert not named(traced, "matmul")
        assert all(x.size < BATCH * STEPS * STEPS for x in node.inputs[3:])


@pytest.mark.parametrize(
    "function",
    [
        lambda q, k, v, present: combined(ops.softmax(products(q, k), -2), v),
        lambda q, k, v, present: combined(ops.softmax(ops.swapaxes(products(q, k), 2, 3)), v),
        lambda q, k, v, present: combined(ops.swapaxes(ops.softmax(products(q, k)), 2, 3), v),
        lambda q, k, v, present: combined(ops.softmax(products(q, k)) * 2, v),
        lambda q, k, v, present: combined(ops.softmax(products(q, k) * -1), v),
        lambda q, k, v, present: combined(ops.softmax(ops.where(causal(present), products(q, k), -2)), v),
        lambda q, k, v, present: combined(ops.where(causal(present), ops.softmax(products(q, k)), 0), v),
        lambda q, k, v, present: combined(ops.softmax(ops.stop_gradient(products(q, k))), v),
        lambda q, k, v, present: combined(ops.softmax(ops.cast(ops.cast(products(q, k), "int32"), "float32")), v),
        lambda q, k, v, present: combined(random.dropout(ops.softmax(products(q, k)), 0.5, (1, STEPS), seed=1), v),
        lambda q, k, v, present: combined(w := ops.softmax(products(q, k)), v) * ops.max(w),
        lambda q, k, v, present: like_a_tutorial(*(ops.swapaxes(x, 0, 2) for x in (q, k, v)), present[:1]),
    ],
)
def test_what_only_looks_like_attention_keeps_its_meaning(function, traced, rng):
    assert_as_written(with_gradients(function), *draw(rng, 3, BATCH, STEPS, HEADS, SIZE), PRESENT, count=1)
    assert not named(traced, "attention_grad")


@pytest.mark.parametrize("shift", [-1, 0, 1])
@pytest.mark.parametrize("is_constant", [False, True])
def test_only_the_causal_mask_is_taken_for_it(shift, is_constant, traced, rng):
    def function(q, k, v):
        steps = ops.arange(STEPS)
        mask = np.tri(STEPS, k=shift, dtype=bool) if is_constant else steps < steps[:, None] + (shift + 1)
        return ops.dot_product_attention(q, k, v, mask=mask)

    assert_as_written(with_gradients(function), *draw(rng, 3, BATCH, STEPS, HEADS, SIZE), count=1)
    assert named(traced, "attention")[0].attrs["causal"] == (shift == 0)


@pytest.mark.parametrize("dtype", ["bool", "int32"])
def test_a_mask_of_integers_comes_apart_only_if_none_can_be_negative(dtype, traced, rng):
    def function(q, k, v, present):
        mask = ops.minimum(ops.cast(present, "int32")[:, None, None], ops.arange(STEPS)[:, None] >= ops.arange(STEPS))
        return ops.dot_product_attention(q, k, v, mask=mask)

    assert_as_written(with_gradients(function), *draw(rng, 3, BATCH, STEPS, HEADS, SIZE), (-1 * PRESENT).astype(dtype))
    assert named(traced, "attention")[0].attrs["causal"] == (dtype == "bool")


def test_random_transposes_and_reshapes_keep_their_order(rng):
    shapes, x = [(2, 3, 4), (6, 4), (2, 2, 6), (4, 3, 2), (2, 3, 2, 2)], np.arange(24, dtype="int32")
    cancelled = 0
    for _ in range(200):
        with tracing(trace := Trace()):
            y = source = trace.placeholder(x.shape, x.dtype)
            for _ in range(4):
                y = ops.reshape(y, shapes[rng.integers(len(shapes))])
                y = ops.transpose(y, rng.permutation(y.ndim).tolist())
        nodes = list(without_needless_transposes(trace.nodes))
        cancelled += len(named(trace.nodes, "transpose")) - len(named(nodes, "transpose"))
        np.testing.assert_array_equal(*(Subgraph([source], each, [y]).evaluate(x)[0] for each in (nodes, trace.nodes)))
    assert cancelled > 10


def test_the_weights_of_attention_still_have_a_gradient(traced, rng):
    def run(*arrays):
        q, k, v = map(ops.convert_to_tensor, arrays)
        with GradientTape() as tape:
            weights = ops.softmax(products(q, k))
            y = combined(random.dropout(weights, 0.5, seed=1), v) ** 2
        return [y, tape.gradient(y, q), *tape.gradient(y, [weights, q])]

    assert_as_written(run, *draw(rng, 3, BATCH, STEPS, HEADS, SIZE))


def test_attention_over_a_single_sample(traced, rng):
    run = with_gradients(lambda q, k, v: combined(ops.softmax(products(q, k)), v))
    assert_as_written(run, *draw(rng, 3, 1, STEPS, HEADS, SIZE))
    assert named(traced, "attention_grad")


def test_a_second_derivative_through_attention(rng):
    run = with_gradients(lambda *xs: with_gradients(like_keras)(*xs)[1])
    assert_as_written(run, *draw(rng, 3, BATCH, STEPS, HEADS, SIZE), PRESENT, tolerance=1e-4)


def test_recomputed_attention_is_the_primitive_both_times(traced, rng):
    assert_as_written(with_gradients(mirrored.remat(like_keras)), *draw(rng, 3, BATCH, STEPS, HEADS, SIZE), PRESENT)
    assert named(traced, "attention_grad")
    assert not named(traced, "matmul")


# Normalization


def by_moments(x, scale, offset):
    mean, variance = ops.moments(wide := ops.cast(x, "float32"), (0, 1))
    y = ops.batch_normalization(wide, mean, variance, -1, offset, scale)
    return ops.cast(y, x.dtype) + ops.cast(mean * variance, x.dtype)


def by_means(x, scale, offset):
    mean = ops.mean(x, -1, keepdims=True)
    return scale * ((x - mean) / ops.sqrt(ops.mean(ops.square(x - mean), -1, keepdims=True) + 0.01)) + offset


def in_groups(x, scale, offset):
    groups = ops.reshape(x, (BATCH, STEPS, 2, 2))
    mean, variance = ops.moments(groups, (1, 3), keepdims=True)
    return (groups - mean) * (ops.rsqrt(0.01 + variance) / ops.reshape(scale, (2, 2)))


def by_other_axes(x, scale, offset):
    return (x - ops.mean(x, 1, keepdims=True)) * ops.rsqrt(ops.var(x, 2, keepdims=True) + 0.01)


def by_a_misplaced_mean(x, scale, offset):
    mean, variance = ops.moments(x := x[:, :4], (0, 2))
    return (x - mean) * ops.rsqrt(variance + 0.01)


def by_another_tensor(x, scale, offset):
    mean, variance = ops.moments(x * 2, (0, 1))
    return (x - mean) * ops.rsqrt(variance + 0.01)


def by_a_sum(x, scale, offset):
    return (x - ops.sum(x, -1, keepdims=True) / 3) * ops.rsqrt(ops.var(x, -1, keepdims=True) + 0.01)


@pytest.mark.parametrize(
    ("function", "is_found"),
    [(f, True) for f in (by_moments, by_means, in_groups)]
    + [(f, False) for f in (by_other_axes, by_a_misplaced_mean, by_another_tensor, by_a_sum)],
)
def test_normalization_gets_its_own_gradient(function, is_found, traced, rng, backend):
    weights = [Variable(rng.uniform(1, 2, 4), dtype="float32") for _ in range(2)]
    run = with_gradients(lambda x: function(x, *(w.value for w in weights)), weights)
    assert_as_written(run, draw(rng, BATCH, STEPS, 4), backend=backend)
    assert len(named(traced, "custom_gradient")) == is_found


def test_halves_that_were_widened_are_not_summed_in_float64(traced, rng):
    run = with_gradients(lambda x: by_moments(x, np.ones(4), np.zeros(4)))
    assert_as_written(run, draw(rng, BATCH, STEPS, 4).astype("float16"), tolerance=2**-9)
    assert {node.output.dtype for node in named(traced, "sum")} == {"float32"}


def test_a_second_derivative_through_normalization(rng):
    def slopes(x):
        return with_gradients(lambda x: by_means(x, 2.0, 1.0))(x)[1]

    assert_as_written(with_gradients(slopes), draw(rng, BATCH, STEPS, 4), tolerance=1e-4)


# Products


@pytest.fixture
def projections(rng):
    """Their kernels and biases, and a function for one of them."""
    weights = [Variable(draw(rng, *shape)) for heads in (4, 2, 2) for shape in ((5, heads, 4), (heads, 4))]
    return weights, lambda x, n: ops.einsum("btd,dhs->bths", x, weights[2 * n]) + weights[2 * n + 1]


def widths(nodes):
    """Of the products in the forward pass. The compiler would merge any that are the same."""
    return Counter(node.output.shape[1] for node in named(nodes, "matmul") if not any(node.attrs["flip"]))


def test_products_of_one_input_are_one(projections, traced, rng, backend):
    weights, project = projections

    def function(x):
        q, k, v = (project(x, n) for n in range(3))
        return ops.concatenate([ops.tanh(q), k * 2, ops.repeat(v, 2, 2)], 2)

    assert_as_written(with_gradients(function, weights), draw(rng, BATCH, STEPS, 5), backend=backend)
    assert widths(traced) == {32: 1}
    assert_as_written(lambda x: [function(x)], draw(rng, BATCH, STEPS, 5), backend=backend)
    assert widths(traced) == {32: 1}


def test_a_weight_that_the_loss_does_not_use_gets_no_gradient(projections, traced, rng):
    weights, project = projections

    def function(x):
        unused, a, b = (project(x, n) for n in range(3))
        return a * b * ops.stop_gradient(unused[:, :, :2])

    assert_as_written(with_gradients(function, weights), draw(rng, BATCH, STEPS, 5), tolerance=1e-3)
    assert widths(traced) == {16: 2}


def test_each_cast_of_an_input_keeps_its_own_gradient(projections, rng):
    _, project = projections

    def run(x):
        with GradientTape() as tape:
            copies = [ops.reshape(ops.reshape(x, (BATCH, -1)), x.shape) for _ in range(2)]
            y = project(copies[0], 1) + project(copies[1], 2)
        return tape.gradient(y, copies)

    assert_as_written(lambda x: run(ops.convert_to_tensor(x)), draw(rng, BATCH, STEPS, 5))
