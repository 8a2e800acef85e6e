"""Functions of `ops`, exported with open sizes and run at sizes that the exporter may never have traced."""

import numpy as np
import pytest

from mirrored import GradientTape, layers, ops
from mirrored.graph.primitive import PRIMITIVES
from tests.exporting.running import Function, assert_agree, exported, op_types


def unary(x):
    names = "abs ceil cos erf exp expm1 floor isfinite negative relu round sigmoid sign sin softplus gelu tanh"
    return [getattr(ops, name)(x) for name in names.split()] + [f(abs(x)) for f in (ops.log, ops.log1p, ops.rsqrt)]


def binary(x):
    y, whole = ops.flip(x, 1), ops.cast(x * 9, "int32")
    floats = [x % y, x // y, abs(x) ** y, ops.arctan2(x, y), ops.minimum(x, y), x != y, (x <= y) | (x >= 1) & ~(y > 0)]
    return [*floats, whole % -4, whole // 4, whole**3, ops.relu(whole), ops.expm1(x * 1e-9) / ops.log1p(y * 1e-9) * y]


def small_types(x):
    flags, small = x > 0, ops.cast(abs(x) * 50, "uint8")
    chosen = ops.where(flags, flags[::-1], x < -1)
    return [small + small * 3, ops.maximum(flags, chosen), ops.pad(flags, 1), ops.max(small, 1), ops.any(flags, 0)]


def reductions(x):
    return [x.mean(), x.std((0, 1)), x.prod(2), x.argmax(1), ops.softmax(x, 1), ops.logsumexp(x, 1), x.min(1)]


def slices(x):
    n = x.shape[1]
    ends = [x[:, 1:], x[:, :-1], x[:, -1], x[:, ::-1], x[:, ::3], x[:, 1::-1], x[:, :100], x[:, -7:], x[:, -2::-2]]
    return [*ends, x[:, n // 2], x[:, : (n + 2) // 5], x[:, n // 4 : n - n // 4], ops.roll(x, 1, 1), x[1:] - x[0]]


def reshapes(x):
    (rows, n, _), extra = x.shape, -x.shape[1] % 8
    padded = ops.pad(x, [(0, 0), (extra // 2, extra - extra // 2), (1, 0)], constant_values=2)
    flat = ops.concatenate([x, x[:, 1:]], 1).reshape(rows * (2 * n - 1), 4)
    return [
        padded.reshape(rows, -1, 8, 5),
        flat,
        ops.tile(x, (2, 3, 1)),
        ops.repeat(x, 2, 1),
        x[:, :1] * ops.ones((n, 1)),
    ]


def positions(x):
    n = x.shape[1]
    angles = ops.arange(n, dtype="float32")[:, None] / n * np.array([1, 2, 3, 4], "float32")
    ramps = [ops.arange(n, 2 * n), ops.linspace(-1, 2, n), ops.arange(n - 1, -1, -1), ops.array(x.shape), ops.eye(n)]
    return [x + ops.sin(angles), ops.tril(x @ ops.swapaxes(x, 1, 2)) * n**-0.5, x / (n + 1), x * (0.1 * n), *ramps]


def lookups(x):
    order, classes = ops.argsort(x[..., 0]), x.argmax(2)
    picked = [ops.take_along_axis(x, order[..., None], 1), ops.take(x, [0, -1], 1), ops.one_hot(classes, 4)]
    picked += [ops.diagonal(x, 1, 2, 1), ops.squeeze(x.sum(2, keepdims=True)[0])]
    return [*picked, ops.sort(x, 1), *ops.top_k(x, 2), ops.cumsum(x / 9, 1), ops.segment_sum(x[0], classes[0], 4)]


def loops(x):
    last, sums = ops.scan(
        lambda total, row: (ops.tanh(total + row), total), x[:, 0], ops.swapaxes(x, 0, 1), reverse=True
    )
    halved = ops.while_loop(lambda y, _: abs(y).max() > 0.1, lambda y, steps: (y / 2, steps + 1), (x, 0))
    chosen = ops.switch(x[0, 0].argmax(), [lambda: x, lambda: x.mean(1, keepdims=True) - x, lambda: ops.exp(x)])
    counted = ops.scan(lambda total, _: (total + 1, None), 0, length=x.shape[1])[0]
    return [last, sums, *halved, chosen, counted, ops.cond(x.sum() > 0, lambda: x[:, 0], lambda: x[:, -1])]


def decomposed(x):
    square = ops.swapaxes(x, 1, 2) @ x / x.shape[1] + ops.eye(4)
    with GradientTape() as tape:
        y = ops.sum(ops.sin(x[..., ::-2]))
    return [ops.linalg.inv(square), *ops.fft((x, x * x)), tape.gradient(y, x)]


@pytest.mark.parametrize(
    "function", [unary, binary, small_types, reductions, slices, reshapes, positions, lookups, loops, decomposed]
)
def test_any_size_gives_the_same_numbers(function, rng, tmp_path):
    model = Function(function)
    run = exported(model, tmp_path, input_signature=[layers.InputSpec(shape=(None, None, 4))])
    for shape in ((1, 2, 4), (4, 4, 4), (3, 19, 4), (2, 133, 4)):
        assert_agree(run, model, rng.normal(size=shape).astype("float32"), traced=function is decomposed)
    assert function is not loops or {"Scan", "Loop", "If"} <= op_types(run.proto.graph)


def test_every_elementwise_primitive_has_a_rule():
    from mirrored.exporting.lowering import LOWERINGS
    from mirrored.exporting.rules import RULES

    elementwise = {name for name, op in PRIMITIVES.items() if op.is_fusible}
    assert elementwise - {*RULES, *LOWERINGS} == {"uniform", "store"}
