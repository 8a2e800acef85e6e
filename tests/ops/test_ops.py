"""Ops against NumPy, run at once and compiled."""

import numpy as np
import pytest

from mirrored import ops, tree
from mirrored.graph.trace import Trace, tracing
from mirrored.ops.dispatch import OPERATIONS
from tests.helpers import compiled

# Each takes `ops` or `numpy`, and an array of shape (5, 4, 6).
FAMILIES = {
    "arithmetic": [
        lambda m, x: [m.add(x, x[0]), m.subtract(1, x), m.multiply(x, 2), m.divide(x, x[:, :1])],
        lambda m, x: [m.floor_divide(x, 0.25), m.mod(x, 0.25), m.power(m.abs(x), x), m.square(x)],
        lambda m, x: [m.sign(x), m.floor(x), m.ceil(x), m.round(x), m.round(x, 1), m.round(50 * x, -1)],
        lambda m, x: [m.exp(x), m.expm1(x), m.sin(x), m.cos(x), m.tan(x / 4), m.tanh(x), m.arctan(x)],
        lambda m, x: [f(x * x) for f in (m.sqrt, m.log, m.log1p, m.log2, m.log10, m.reciprocal)],
        lambda m, x: [m.clip(x, -0.5, 1), m.clip(x, None, 0), m.logaddexp(100 * x, x), m.where(x > 0, x, 3)],
        lambda m, x: [f(x > 0, x < 1) for f in (m.logical_and, m.logical_or, m.logical_xor)],
        lambda m, x: [f(m.where(x > 1, np.nan, m.where(x < 0, -np.inf, x))) for f in (m.isnan, m.isinf)],
        lambda m, x: m.isclose(x, m.round(x), atol=0.2),
    ],
    "reductions": [
        lambda m, x: [f(x, axis=(0, 2)) for f in (m.sum, m.mean, m.max, m.min, m.var, m.std)],
        lambda m, x: [
            m.prod(x, 1, keepdims=True),
            m.max(x, 1, initial=1),
            m.var(x),
            m.count_nonzero(x > 0, 0),
        ],
        lambda m, x: [m.any(x > 1, 1), m.all(x > -1, (0, 1), keepdims=True)],
        lambda m, x: [m.argmax(m.round(x), -1), m.argmin(m.round(x), 0), m.argmax(x, keepdims=True)],
        lambda m, x: [m.cumsum(x, 0), m.cumsum(x > 0), m.cumprod(x, -1)],
        lambda m, x: [getattr(m, "linalg", m).norm(x, order, 1) for order in (None, 0, 1, 3, np.inf, -np.inf)],
    ],
    "creation": [
        lambda m, x: [m.zeros_like(x), m.ones_like(x), m.full_like(x, 2), x + m.ones(6), m.full((2, 3), 1.5)],
        lambda m, x: [m.arange(5), m.arange(1, 2, 0.25), m.linspace(0, 1, 7), m.eye(3, 4, 1), m.tri(4, k=-1)],
        lambda m, x: [m.tril(x, 1), m.triu(x, -1), *m.meshgrid(x[0, 0], x[:, 0, 0], x[0, :, 0])],
    ],
    "shapes": [
        lambda m, x: [
            m.reshape(x, (-1, 8)),
            m.transpose(x),
            m.swapaxes(x, 0, -1),
            m.moveaxis(x, (0, 1), (2, 0)),
        ],
        lambda m, x: [m.expand_dims(x, (0, -1)), m.squeeze(x[:, :1]), m.broadcast_to(x, (2, 5, 4, 6))],
        lambda m, x: [m.concatenate([x, x[:, :2]], 1), m.stack([x, -x], -1), *m.split(x, [1, -2], 2)],
        lambda m, x: [m.tile(x, (2, 1, 1, 3)), m.tile(x, 2), m.repeat(x, 2, 0), m.repeat(x, [1, 0, 3, 2], 1)],
        lambda m, x: [m.flip(x), m.flip(x, 1), m.roll(x, 7), m.roll(x, (1, -2), (0, 2)), *m.split(x, 2, 1)],
        lambda m, x: [m.pad(x, ((0, 0), (1, 3), (2, 0)), mode) for mode in ("constant", "reflect", "symmetric")],
        lambda m, x: [
            m.take(x, [[3, -1]], 1),
            m.take(x, 7),
            m.take_along_axis(x, m.argmax(x, 1)[:, None], 1),
        ],
        lambda m, x: [x[-1], x[..., None, ::-2], x[[0, 3], :, [1, -1]], x[:, [[0], [2]], [1, 2]], x[:, 3:1]],
    ],
    "products": [
        lambda m, x: [m.matmul(x, m.transpose(x[0])), m.matmul(x[0, :, 0], x), m.outer(x[0], x[1, 1])],
        lambda m, x: [m.dot(x, m.swapaxes(x, 1, 2)), m.dot(x, x[0, 0]), m.dot(x, 2)],
        lambda m, x: [m.tensordot(x, x[0]), m.tensordot(x, x, ((2, 0), (2, 0))), m.tensordot(x[0], x[1], 0)],
    ],
}


def assert_same(found, expected):
    for a, b in zip(tree.flatten(found), tree.flatten(expected), strict=True):
        a, b = np.asarray(a), np.asarray(b)
        assert (a.shape, a.dtype.kind) == (b.shape, b.dtype.kind)
        np.testing.assert_allclose(a, b, rtol=1e-5, atol=1e-5)


@pytest.fixture
def x(rng):
    return rng.normal(size=(5, 4, 6)).astype("float32")


@pytest.mark.parametrize("family", FAMILIES)
def test_at_once(family, x):
    for case in FAMILIES[family]:
        assert_same(case(ops, ops.convert_to_tensor(x)), case(np, x))


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("family", FAMILIES)
def test_compiled(family, count, backend, x):
    cases = FAMILIES[family]
    found = compiled(lambda x: [case(ops, x) for case in cases], x, backend=backend, count=count)
    assert_same(found, [case(np, x) for case in cases])


SIZES = dict(zip("abcdeo.", (2, 3, 4, 5, 6, 1, 7), strict=True))


def shapes_of(formula):
    return [[SIZES[x] for x in term] for term in formula.partition("->")[0].replace("...", ".").split(",")]


@pytest.mark.parametrize("dtype", ["float32", "int32"])
def test_einsum(dtype, rng):
    formulas = ["ba", "aa", "aba->b", "cb,ab", "...a,ab", "a...b,b...->...a", "...a,...a->...", "a,b,c->cab"]
    for _ in range(150):
        terms = ["".join(rng.choice(list("abcdeo"), rng.integers(5))) for _ in range(rng.integers(1, 4))]
        kept = [x for x in rng.permutation(sorted(set("".join(terms)))) if rng.random() < 0.6]
        formulas.append(f"{','.join(terms)}->{''.join(kept)}")
    for formula in formulas:
        arrays = [rng.integers(-3, 4, shape).astype(dtype) for shape in shapes_of(formula)]
        np.testing.assert_array_equal(ops.einsum(formula, *arrays), np.einsum(formula, *arrays), formula, strict=True)


def test_einsum_broadcasts(x):
    arrays = x[:, :1], x[0]
    assert_same(ops.einsum("...a,...a->...", *arrays), np.einsum("...a,...a->...", *arrays))


@pytest.mark.parametrize("formula", ["abc,cde->abde", "abcd,cde->abe", "ab,cb->ca", "abc,abd->acd", "ba,bc->ac"])
def test_einsum_moves_nothing_that_a_flip_can_read(formula):
    trace = Trace()
    with tracing(trace):
        ops.einsum(formula, *(trace.placeholder(shape, "float16") for shape in shapes_of(formula)))
    assert [node.op.name for node in trace.nodes if node.op.name != "reshape"] == ["matmul"]


def test_halves_are_summed_in_float32():
    ones = ops.ones(4096, "bfloat16")
    assert [float(y) for y in (ops.sum(ones), ops.cumsum(ones)[-1], ops.norm(ones))] == [4096, 4096, 64]
    assert float(ops.average_pool(ops.full((1, 4, 1), 60_000, "float16"), 4)) == 60_000


def test_lists_of_traced_tensors_and_computed_starts(x):
    def pick(x):
        return ops.convert_to_tensor([ops.max(x), 2.0]), ops.slice(x, (0, ops.argmax(x[0, :3, 0]), 1), (5, 2, -1))

    start = np.argmax(x[0, :3, 0])
    assert_same(compiled(pick, x), (np.array([x.max(), 2]), x[:, start : start + 2, 1:]))


def test_symbolic_arguments_take_the_call():
    class Symbol:
        def __symbolic_call__(self, function, args, kwargs):
            return function, args, kwargs

    parts = [1, Symbol()]
    assert ops.stack(parts, axis=1) == (OPERATIONS["stack"], (parts,), {"axis": 1})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ops.where(x > 0), "both x1 and x2"),
        (lambda x: ops.squeeze(x, 1), "size 1"),
        (lambda x: ops.split(x, 2), "divides the size 5"),
        (lambda x: ops.pad(x, [(1, 1)] * 2), "each axis"),
        (lambda x: ops.slice(x, (0, 3, 0), (1, 2, 1)), "do not fit"),
        (lambda x: ops.take(x, [4], 1), "Index 4"),
        (lambda x: ops.norm(x[0], 3), "'fro'"),
        (lambda x: ops.einsum("ab->a", x), "no formula"),
        (lambda x: ops.einsum("abc->aa", x), "no formula"),
        (lambda x: ops.einsum("abc,acb", x, x), "do not fit"),
        (lambda x: ops.conv(x, np.ones((2, 4, 3))), "6 channels"),
        (lambda x: ops.max_pool(x, 2, data_format="NCHW"), "channels_last"),
        (lambda x: ops.categorical_crossentropy(x[..., 0], x), "use sparse_categorical"),
        (lambda x: ops.sparse_categorical_crossentropy(x, x), "use categorical"),
    ],
)
def test_errors(call, message, x):
    with pytest.raises(ValueError, match=message):
        call(x)
