"""What the passes make of small functions. Their results are also compared with running eagerly."""

from collections import Counter

import numpy as np
import pytest

from mirrored import GradientTape, ops, tree
from mirrored.compiler.program import MAIN_STREAM, SIDE_STREAM
from mirrored.graph.convolution import conv, conv_filter_grad, conv_input_grad
from mirrored.graph.matmul import stacked_matmul
from mirrored.graph.normalization import normalize
from mirrored.graph.reductions import all_finite
from mirrored.graph.tensor import Tensor, constant
from mirrored.graph.window import Window
from mirrored.runtime.function import Function
from mirrored.variables import Variable
from tests.compiler.orders import run_in_random_order
from tests.helpers import compiled, program_of, replicas

ROWS = 6
W = np.random.default_rng(0).normal(size=(4, 4)).astype("float32")

ROW_MIXING = {
    "time first": lambda x: ops.reshape(ops.transpose(x, (1, 0, 2)), (-1, 4)) @ W,
    "batch first": lambda x: ops.sum(ops.reshape(x, (-1, 4)) @ W, axis=0),
    "across rows": lambda x: ops.reshape(x, (4, -1)) * 2,
    "pairs": lambda x: ops.einsum("atd,btd->ab", x, x),
    "outer": lambda x: x[:, None, 0, 0] - x[None, :, 1, 1],
    "stacked batches": lambda x: ops.concatenate([x, ops.ones_like(x), -x]) * ops.arange(3 * ROWS)[:, None, None],
    "joined": lambda x: ops.concatenate([ops.concatenate([x + 1, x @ W], 2), ops.concatenate([-x, x + 1], 2)], 1),
    "stacked steps": lambda x: ops.stack([ops.tanh(ops.tile(x[:, t], (1, 16))) for t in range(3)]),
    "some rows": lambda x: x[1:4] + x[0],
    "extremes": lambda x: (ops.max(x, axis=0), ops.min(x), ops.prod(x, axis=0), ops.argmax(x, axis=0)),
    "softmax down": lambda x: ops.softmax(x, axis=0),
    "rows as a table": lambda x: ops.take(x, np.array([5, 0, 0, 2]), axis=0),
    "own labels": lambda x: x[ops.arange(ROWS), ops.argmax(x[:, :, 0], axis=1)],
    "padded": lambda x: ops.pad(x, ((1, 2), (0, 0), (1, 0))),
    "two sums": lambda x: ops.sum(x, axis=0) + ops.sum(x * x, axis=0) + 1,
    "empty": lambda x: ops.sum(x[:, :0], axis=1),
}


@pytest.mark.parametrize("name", ROW_MIXING)
def test_partition_keeps_the_answer(backend, name, rng):
    x = rng.normal(size=(ROWS, 3, 4)).astype("float32")
    wanted = tree.flatten(ROW_MIXING[name](constant(x)))
    for count in (1, 4, 8):
        got = tree.flatten(compiled(ROW_MIXING[name], x, backend=backend, count=count))
        for a, b in zip(got, wanted, strict=True):
            np.testing.assert_allclose(a, b, rtol=1e-5, atol=1e-5)


def ops_of(program):
    return Counter(instruction.op for instruction in program.instructions)


def test_merging_batch_with_time_exchanges_nothing():
    def both_orders(x):
        flat = ops.reshape(ops.transpose(x, (1, 0, 2)), (-1, 4)) @ W
        return ops.transpose(ops.reshape(flat, (3, ROWS, 4)), (1, 0, 2)) + x @ W

    assert "copy" not in ops_of(program_of(both_orders, np.ones((ROWS, 3, 4), "float32"), count=3))


def test_many_sums_share_one_exchange():
    def sums(x):
        return sum(ops.sum(x[:, t], axis=0) for t in range(20)), ops.sum(x * x)

    assert ops_of(program_of(sums, np.ones((ROWS, 20, 4), "float32"), count=3))["copy"] == 3 * 2


def test_a_large_sum_sends_each_replica_about_twice_its_size():
    program = program_of(lambda x: ops.transpose(x) @ x, np.ones((8, 1024), "float32"), count=4)
    copies = [i for i in program.instructions if i.op == "copy"]
    assert len(copies) == 2 * 4 * 3
    assert sum(i.inputs[0].nbytes for i in copies if i.stream.replica == 0) == 2 * 3 * 2**20


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: ops.tanh(x * 2 + 1) - x, {"fused": 1}),
        (lambda x: ops.concatenate([x * 2, ops.exp(x)], -1), {"fused": 2}),
        (ops.softmax, {"fused": 1}),
        (lambda x: normalize(x, -1, constant(W[0]), constant(W[1]), 1e-3)[0] + x, {"fused": 1}),
        (lambda x: ops.relu(normalize(x, (0, 1), constant(W[0]), constant(W[1]), 1e-3)[0]) + x, {"fused": 2}),
        (lambda x: ops.relu(x @ W + W[0]) @ W, {"matmul": 2}),
    ],
)
def test_fusion(function, expected, rng):
    x = rng.normal(size=(ROWS, 3, 4)).astype("float32")
    assert ops_of(program_of(function, x)) == expected
    np.testing.assert_allclose(compiled(function, x), function(constant(x)), rtol=1e-5, atol=1e-5)


def test_weight_gradients_run_beside_the_backward_pass(rng):
    weights = [Variable(W) for _ in range(3)]

    def gradients(x):
        with GradientTape() as tape:
            for weight in weights:
                x = ops.tanh(x @ weight)
        return tape.gradient(x, weights)

    instructions = program_of(gradients, np.ones((8192, 4), "float32")).instructions
    streams = [i.stream.role for i in instructions if i.op == "matmul" and i.outputs[0].shape == W.shape]
    assert streams == [SIDE_STREAM, SIDE_STREAM, MAIN_STREAM]  # the last has nothing to run beside


@pytest.mark.parametrize("bad", [None, np.inf, np.nan])
def test_overflow_is_found_in_the_operands_of_a_wide_product(backend, bad):
    def check(a, b):
        return all_finite([ops.transpose(stacked_matmul(a, b, (True, False), "float32"))])

    a, b = np.full((2, 64), 65504, "float16"), np.full((2, 64), 65504, "float16")
    b[1] = 0
    a[1, 5] = bad or 1
    assert "matmul" not in ops_of(program_of(check, a, b))
    assert compiled(check, a, b, backend=backend) == bool(check(constant(a), constant(b))) == (bad is None)


@pytest.mark.parametrize("spoilt", [None, 0, 1])
def test_an_operand_whose_sum_is_checked_is_not_read_again(backend, spoilt, rng):
    def check(a, b):
        return all_finite([stacked_matmul(a, b, (True, False), "float32"), ops.sum(ops.cast(b, "float32"), axis=0)])

    operands = [rng.normal(size=(64, 64)).astype("float16") for _ in range(2)]
    if spoilt is not None:
        operands[spoilt][3, 5] = np.inf
    (read,) = (i.inputs for i in program_of(check, *operands).instructions if i.op == "all_finite")
    assert [(x.dtype, x.size) for x in read] == [("float16", 64 * 64), ("float32", 64)]
    assert compiled(check, *operands, backend=backend) == (spoilt is None)


@pytest.mark.parametrize(("padding", "strides"), [("causal", (1, 1)), ("same", (2, 1)), ("same", (1, 2))])
@pytest.mark.parametrize("rows", [1, 2])
def test_no_library_is_given_uneven_padding(backend, padding, strides, rows, rng):
    window = Window.over((6, 5), (3, 2), strides, padding)
    x, dy = (rng.normal(size=(rows, *size, 4)).astype("float32") for size in (window.image, window.result))
    filters = constant(rng.normal(size=(4, 3, 2, 4)))

    def all_three(x, dy):
        return conv(x, filters, window), conv_input_grad(dy, filters, window), conv_filter_grad(x, dy, window)

    windows = [i.attrs["window"] for i in program_of(all_three, x, dy).instructions if "window" in i.attrs]
    assert [w.before == w.after for w in (window, *windows)] == [False, True, True, True]
    got = compiled(all_three, x, dy, backend=backend, count=2)
    for a, b in zip(got, all_three(constant(x), constant(dy)), strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-5, atol=1e-5)


def test_dead_temporaries_are_reused():
    def chain(x):
        for _ in range(20):
            x = x @ W
        return x

    x = np.ones((1024, 4), "float32")
    assert program_of(chain, x).arena_bytes == [2 * x.nbytes]


def test_variables_can_trade_places(backend, rng):
    first, second, x = rng.normal(size=(3, 4, 4)).astype("float32")
    a, b, c = Variable(first), Variable(second), Variable(first)

    def swap(x):
        old = a.value
        a.assign(b)
        b.assign(old)
        c.assign(ops.transpose(c) + x)
        return old * 1

    np.testing.assert_array_equal(compiled(swap, x, backend=backend), first)
    for variable, wanted in ((a, second), (b, first), (c, first.T + x)):
        np.testing.assert_array_equal(variable.numpy(), wanted)


def test_the_waits_are_enough_for_any_order(rng):
    def exchanges(x):
        centered = ops.tanh(x - ops.mean(x, axis=0))
        return ops.transpose(centered) @ x, ops.sum((centered @ ops.transpose(x)) @ x)

    x, devices = rng.normal(size=(7, 512)).astype("float32"), replicas("cpu", 3).devices
    function = Function(exchanges, devices)
    wanted, step = function(x), function.step_for(Tensor(x.shape, "float32"))

    def matches(seed):
        for block in step.blocks.values():
            if block.nbytes > 64:
                step.backend.write(0, block, np.full(block.nbytes, 255, "uint8"))
        step.write_inputs([x])
        run_in_random_order(step, seed)
        return all(map(np.array_equal, step.results(), wanted))

    assert all(map(matches, range(10)))
    for instruction in step.program.instructions:
        instruction.waits = ()
    assert not any(map(matches, range(3)))


def test_branching_on_a_value_says_what_to_write():
    with pytest.raises(TypeError, match=r"ops\.where"):
        compiled(lambda x: x if x[0] > 0 else -x, np.ones(2, "float32"))
