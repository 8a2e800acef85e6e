"""Every gradient against float64 finite differences, along random directions."""

import numpy as np
import pytest

import mirrored
from mirrored import ops
from mirrored.graph import (
    attention,
    convolution,
    dtypes,
    fourier,
    indexing,
    matmul,
    normalization,
    pooling,
    primitive,
    sorting,
)
from mirrored.graph.tensor import constant
from mirrored.graph.trace import Trace, emit, tracing
from mirrored.graph.window import Window
from mirrored.tape import GradientTape

STEP = 1e-6
STRIDED = Window.over((5, 6), (3, 2), (2, 1), "same", (1, 2))
POOL = Window.over((5, 6), (3, 2), (2, 2), "same")
DEEP = Window.over((4, 3, 3), (3, 2, 2), (2, 1, 2), "same")
ROWS = constant([[2, 0, 2, 3], [1, 1, 1, 0]])
WINNERS = constant(np.random.default_rng(0).integers(0, 6, (2, 3, 3, 2)), "uint8")
PAIR, ONE, BLOCK = [(3, 1, 4), (2, 4)], [(3, 4)], [(3, 4, 5)]


def positive(x):
    return x * x + 0.5


def normalized(axis):
    return lambda x, scale, offset: normalization.normalize(x, axis, scale, offset, 1e-3)[0]


def flipped(*flip):
    return lambda a, b: matmul.stacked_matmul(a, b, flip)


# The first word of a name is the primitive that the case must reach. Each gives a function and its shapes.
PRIMITIVES = {
    **{op: (getattr(ops, op), PAIR) for op in ("add", "subtract", "multiply", "maximum", "minimum", "arctan2")},
    **{op: (getattr(ops, op), ONE) for op in ("negative", "abs", "relu", "exp", "expm1", "sin", "cos")},
    **{op: (getattr(ops, op), ONE) for op in ("tanh", "sigmoid", "erf")},
    **{op: (lambda x, op=op: getattr(ops, op)(positive(x)), ONE) for op in ("log", "log1p", "sqrt", "rsqrt")},
    **{op: (lambda x, op=op: getattr(ops, op)(x, (0, 2)), BLOCK) for op in ("sum", "prod", "max", "min")},
    "divide": (lambda a, b: a / positive(b), PAIR),
    "mod": (lambda a, b: 3 * a % positive(b), PAIR),
    "power": (lambda a, b: positive(a) ** b, PAIR),
    "power of a negative number": (lambda x: x**4, ONE),
    "where": (lambda a, b: ops.where(a > b, a, b * b), PAIR),
    "broadcast": (lambda x: ops.broadcast_to(x, (2, 3, 5, 4)), [(3, 1, 4)]),
    "prod with zeros": (lambda x: ops.prod(ops.relu(x), 1), [(12, 3)]),
    "reshape": (lambda x: ops.reshape(x, (6, 10)), BLOCK),
    "transpose": (lambda x: ops.transpose(x, (1, 2, 0)), BLOCK),
    "slice": (lambda x: x[1:, ::-2, 4:0:-3], BLOCK),
    "pad": (lambda x: ops.pad(x, [(1, 2), (0, 0), (0, 3)], constant_values=2), BLOCK),
    "concatenate": (lambda a, b: ops.concatenate([a, b, a], 1), [(3, 2), (3, 4)]),
    "gather": (lambda table: indexing.gather(table, ROWS), [(2, 5, 3)]),
    "permute": (lambda x: sorting.permute(x, constant([[2, 0, 3, 1], [1, 2, 3, 0]])), [(2, 4)]),
    "permute back": (lambda x: sorting.permute(x, constant([[2, 0, 3, 1], [1, 2, 3, 0]]), inverse=True), [(2, 4)]),
    "gather with shared indices": (lambda table: indexing.gather(table, ROWS[:1]), [(2, 5, 3)]),
    "scatter_add": (lambda rows: indexing.scatter_add(rows, ROWS, 5), [(2, 4, 3)]),
    "matmul": (flipped(False, False), [(2, 3, 4), (2, 4, 5)]),
    "matmul with the left flipped": (flipped(True, False), [(4, 3), (4, 5)]),
    "matmul with the right flipped": (flipped(False, True), [(3, 4), (5, 4)]),
    "matmul with both flipped": (flipped(True, True), [(2, 4, 3), (2, 5, 4)]),
    "dft": (lambda real, imag: ops.stack(fourier.dft(real, imag, -1)), [(2, 6), (2, 6)]),
    "conv": (lambda x, w: convolution.conv(x, w, STRIDED, 2), [(2, 5, 6, 4), (6, 3, 2, 2)]),
    "conv_input_grad": (
        lambda y, w: convolution.conv_input_grad(y, w, STRIDED, 2),
        [(2, 3, 6, 6), (6, 3, 2, 2)],
    ),
    "conv_filter_grad": (
        lambda x, y: convolution.conv_filter_grad(x, y, STRIDED, 2),
        [(2, 5, 6, 4), (2, 3, 6, 6)],
    ),
    "conv of volumes": (lambda x, w: convolution.conv(x, w, DEEP, 2), [(2, 4, 3, 3, 4), (6, 3, 2, 2, 2)]),
    "conv_input_grad of volumes": (
        lambda y, w: convolution.conv_input_grad(y, w, DEEP, 2),
        [(2, 2, 3, 2, 6), (6, 3, 2, 2, 2)],
    ),
    "conv_filter_grad of volumes": (
        lambda x, y: convolution.conv_filter_grad(x, y, DEEP, 2),
        [(2, 4, 3, 3, 4), (2, 2, 3, 2, 6)],
    ),
    "max_pool": (lambda x: pooling.max_pool(x, POOL), [(2, 5, 6, 2)]),
    "max_unpool": (lambda y: emit(pooling.MAX_UNPOOL, [y, WINNERS], window=POOL), [(2, 3, 3, 2)]),
    "pool_pick": (lambda x: emit(pooling.POOL_PICK, [x, WINNERS], window=POOL), [(2, 5, 6, 2)]),
    "average_pool": (lambda x: pooling.average_pool(x, window=POOL), [(2, 5, 6, 2)]),
    "average_unpool": (lambda y: emit(pooling.AVERAGE_UNPOOL, [y], window=POOL), [(2, 3, 3, 2)]),
}

COMPOSITES = {
    "softmax": (lambda x: ops.softmax(x, (0, 2)), BLOCK),
    "log_softmax": (ops.log_softmax, BLOCK),
    "normalize over the batch": (normalized((0, 1)), [(3, 4, 5), (5,), (5,)]),
    "normalize along rows": (normalized(-1), [(3, 4, 5), (5,), (5,)]),
    "normalize with scalars": (normalized(-1), [(3, 4), (), ()]),
    "split": (lambda x: ops.split(x, [1, 3], 2)[0] * ops.split(x, [1, 3], 2)[2], BLOCK),
    "average_pool of volumes": (lambda x: pooling.average_pool(x, DEEP), [(2, 4, 3, 3, 2)]),
    "softplus": (ops.softplus, ONE),
    "attention": (lambda *qkv: attention.attention(*qkv, 0.7, causal=True), [(2, 4, 3, 5)] * 3),
    "einsum": (lambda a, b: ops.einsum("bii,bij->jb", a, b), [(2, 3, 3), (2, 3, 4)]),
    "indexing": (lambda x: x[[0, 2, 0], 1:, [4, 1, 4]], BLOCK),
    "take_along_axis": (lambda x: ops.take_along_axis(x, ROWS[:, None] % 2, 0), [(2, 3, 4)]),
    "scan": (lambda x: ops.scan(lambda c, row: (ops.sin(c) * row, c @ row.T), x[0], x, reverse=True)[1], BLOCK),
    "cond": (lambda x: ops.cond(ops.sum(x * x) > 0, lambda: x @ x.T, lambda: ops.log(-x @ x.T)), ONE),
    "while_loop": (lambda x: ops.while_loop(lambda i, y: i < 2, lambda i, y: (i + 1, y * x), (0, x), 4)[1], ONE),
    "remat": (mirrored.remat(lambda x: ops.softmax(x @ x.T)), ONE),
    "cumsum": (lambda x: ops.cumsum(x, 2), BLOCK),
    "logsumexp": (lambda x: ops.logsumexp(x, 1), BLOCK),
    "cross-entropy": (lambda x: ops.sparse_categorical_crossentropy([3, 0, 1], ops.softmax(x)), ONE),
}
CASES = PRIMITIVES | COMPOSITES


def interpret(function, arrays):
    """Trace `function` and evaluate its nodes one by one. Gives the results, and the primitives used."""
    trace = Trace()
    with tracing(trace):
        inputs = [trace.placeholder(array.shape, array.dtype.name) for array in arrays]
        outputs = function(*inputs)
    values = dict(zip(inputs, arrays, strict=True))
    for node in trace.nodes:
        given = [values.get(x, x.data) for x in node.inputs]
        if node.op.evaluate is None:
            expanded = node.op.decomposition(*(constant(x, x.dtype.name) for x in given), **node.attrs)
            results = [x.data for x in expanded]
        else:
            results = node.op.run(given, [y.dtype for y in node.outputs], node.attrs)
        assert [(y.shape, y.dtype) for y in node.outputs] == [(y.shape, y.dtype.name) for y in results]
        values.update(zip(node.outputs, results, strict=True))
    return [values.get(y, y.data) for y in outputs], {node.op.name for node in trace.nodes}


def projected(y):
    """A fixed random combination of the elements."""
    return ops.sum(y * constant(np.random.default_rng(1).normal(size=y.shape), "float64"))


def gradient_of(function):
    def gradient(*inputs):
        with GradientTape() as tape:
            total = projected(function(*inputs))
        return tape.gradient(total, list(inputs))

    return gradient


def assert_gradient(function, shapes, rng):
    arrays = [rng.normal(size=shape) for shape in shapes]
    found, _ = interpret(gradient_of(function), arrays)

    def moved(index, change):
        inputs = [np.asarray(x + change) if i == index else x for i, x in enumerate(arrays)]
        return interpret(lambda *xs: [projected(function(*xs))], inputs)[0][0]

    for index, gradient in enumerate(found):
        direction = rng.normal(size=shapes[index])
        slope = (moved(index, STEP * direction) - moved(index, -STEP * direction)) / (2 * STEP)
        assert gradient.shape == shapes[index]
        np.testing.assert_allclose(np.sum(gradient * direction), slope, rtol=1e-6, atol=1e-7)


def test_the_cases_cover_every_rule(rng):
    for name, (function, shapes) in PRIMITIVES.items():
        _, used = interpret(lambda *xs, f=function: [f(*xs)], [rng.normal(size=shape) for shape in shapes])
        assert name.split()[0] in used
    rounding = {"cast"}  # no match for finite differences, so it has a test below
    of_replicas = {"own_total", "laid_like"}  # no meaning on one device, so test_own_statistics.py checks them
    with_rules = {name for name, op in primitive.PRIMITIVES.items() if op.gradient}
    assert {name.split()[0] for name in PRIMITIVES} | rounding | of_replicas == with_rules


@pytest.mark.parametrize("name", CASES)
def test_first_order(name, rng):
    assert_gradient(*CASES[name], rng)


@pytest.mark.parametrize("name", CASES)
def test_second_order(name, rng):
    function, shapes = CASES[name]

    def penalty(*inputs):
        slopes = gradient_of(lambda *xs: ops.sin(function(*xs)))(*inputs)
        return sum(projected(slope) for slope in slopes)

    assert_gradient(penalty, shapes, rng)


@pytest.mark.parametrize("op", ["sign", "floor", "ceil", "round", "stop_gradient"])
def test_flat_primitives_pass_nothing(op, rng):
    x = rng.normal(size=(3, 4))
    (found,), _ = interpret(gradient_of(lambda x: x + getattr(ops, op)(x)), [x])
    np.testing.assert_array_equal(found, interpret(gradient_of(lambda x: x), [x])[0][0])


def test_a_lone_zero_gets_the_product_of_the_others():
    def slope(x):
        with GradientTape() as tape:
            y = ops.prod(x, 1)
        return [tape.gradient(y, x)]

    (found,), _ = interpret(slope, [np.array([[2.0, 0, 3], [0, 0, 3]])])
    np.testing.assert_array_equal(found, [[0, 6, 0], [0, 0, 0]])


def test_ties_share_the_gradient():
    def slopes(x):
        with GradientTape() as tape:
            results = ops.max(x), ops.maximum(x, 3)
        return [tape.gradient(y, x) for y in results]

    found, _ = interpret(slopes, [np.array([3.0, 1, 3, 3, 3])])
    np.testing.assert_array_equal(found, [[0.25, 0, 0.25, 0.25, 0.25], [0.5, 0, 0.5, 0.5, 0.5]])


@pytest.mark.parametrize("half", ["float16", "bfloat16"])
@pytest.mark.parametrize("formula", ["ij,jk->ik", "ij,kj->ik", "ij,jk->ki", "ij,jk->ijk"])
def test_casts_give_the_gradient_of_the_unrounded_function(formula, half, rng):
    def product(dtype):
        return lambda x, w: ops.einsum(formula, ops.cast(x, dtype), ops.cast(w, dtype))

    arrays = [rng.normal(size=shape).astype("float32") for shape in [(3, 4), (4, 4)]]
    found, _ = interpret(gradient_of(product(half)), arrays)
    expected, _ = interpret(gradient_of(product("float64")), arrays)
    for a, b in zip(found, expected, strict=True):
        assert a.dtype == "float32"
        assert np.linalg.norm(a - b) < (2e-3 if half == "float16" else 2e-2) * np.linalg.norm(b)


def test_a_weights_gradient_does_not_overflow_in_half_precision():
    def slope(x, w):
        with GradientTape() as tape:
            y = x @ ops.cast(w, "float16")
        return [tape.gradient(y, w)]

    (found,), _ = interpret(slope, [np.full((100, 2), 1000, "float16"), np.ones((2, 3), "float32")])
    np.testing.assert_array_equal(found, np.full((2, 3), 100_000))


@pytest.mark.parametrize("causal", [False, True])
def test_the_attention_primitive_agrees_with_its_pieces(causal, rng):
    def attend(*qkv):
        return attention.attention(*qkv, 0.7, causal)

    halves = [rng.normal(size=shape).astype("float16") for shape in [(2, 4, 3, 8), (2, 6, 3, 8), (2, 6, 3, 5)]]
    found, used = interpret(gradient_of(attend), halves)
    expected, pieces = interpret(gradient_of(attend), [x.astype("float64") for x in halves])
    assert {"attention", "attention_grad"} <= used - pieces
    for a, b in zip(found, expected, strict=True):
        assert np.linalg.norm(a - b) < 3e-3 * np.linalg.norm(b)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("float16", 4e-3), ("bfloat16", 3e-2)])
def test_a_second_derivative_of_attention_goes_through_its_decomposition(dtype, tolerance, rng):
    def fused(x, q):  # the keys are the values, so one operand is in two places
        return emit(attention.ATTENTION, [q, x, x], scale=0.7, causal=True)

    def penalty(attend):
        return gradient_of(lambda *xs: sum(projected(slope) for slope in gradient_of(attend)(*xs)))

    arrays = [rng.normal(size=(2, 4, 3, 8)).astype(dtypes.to_numpy(dtype)) for _ in range(2)]
    found, used = interpret(penalty(fused), arrays)
    pieces = penalty(lambda x, q: attention.attention(q, x, x, 0.7, True))
    expected, _ = interpret(pieces, [x.astype("float64") for x in arrays])
    assert "attention_grad" in used
    for a, b in zip(found, expected, strict=True):
        assert np.linalg.norm(a - b) < tolerance * np.linalg.norm(b)
