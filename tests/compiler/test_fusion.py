"""How many passes over memory the compiler leaves, and that the results stay those of NumPy, op by op."""

import numpy as np
import pytest

from mirrored import ops, tree
from mirrored.compiler import fuse, pipeline, staged_sums
from mirrored.graph.elementwise import uniform
from mirrored.graph.matmul import stacked_matmul
from mirrored.graph.normalization import normalize
from mirrored.graph.reductions import all_finite, max_abs
from mirrored.graph.shapes import TRANSPOSE
from mirrored.graph.tensor import constant
from mirrored.tape import GradientTape
from tests.helpers import compiled, program_of

CHANNELS = constant(np.linspace(0.5, 1.5, 12), "float32")


def passes(function, *arrays):
    """The instructions that touch as many elements as the first array has."""
    instructions = program_of(function, *arrays).instructions
    return [i for i in instructions if any(buffer.size >= arrays[0].size for buffer, _ in i.accesses())]


def assert_same_as_op_by_op(function, *arrays, backend):
    wanted = tree.flatten(function(*map(constant, arrays)))
    for count in (1, 3):
        for got, y in zip(tree.flatten(compiled(function, *arrays, backend=backend, count=count)), wanted, strict=True):
            np.testing.assert_allclose(got, y, atol=1e-5 * max(np.abs(y).max(), 1))


def group_norm_block(x, dy):
    bias = CHANNELS * 2
    with GradientTape() as tape:
        tape.watch([x, bias])
        groups = ops.reshape(x + bias, (len(x), 8, 8, 3, 4))
        y = normalize(groups, (1, 2, 4), ops.reshape(CHANNELS, (3, 4)), constant(0.5), 1e-3)[0]
        y = ops.silu(ops.reshape(y, x.shape))
        loss = ops.sum(y * dy)
    dx, d_bias = tape.gradient(loss, [x, bias])
    return ops.max_pool(y, 2), ops.max_pool(dx, 2), d_bias


def test_group_normalization_fuses_with_its_neighbours(backend, rng, monkeypatch):
    x, dy = rng.normal(size=(2, 5, 8, 8, 12)).astype("float32")
    # The statistics, the result with its gradient's sums, that gradient, and the two pools.
    assert len(passes(group_norm_block, x, dy)) == 5
    assert_same_as_op_by_op(group_norm_block, x, dy, backend=backend)
    monkeypatch.setattr(staged_sums, "_LEAST_ELEMENTS", 1)
    assert {i.attrs["kernel"].axes for i in passes(group_norm_block, x, dy) if i.op == "fused"} == {(1, 2)}
    assert_same_as_op_by_op(group_norm_block, x, dy, backend=backend)


def test_a_staged_sum_may_be_of_an_operand_that_is_broadcast_to_more_axes(backend, rng, monkeypatch):
    def function(x, gate):
        return ops.sum(ops.tanh(x * gate * constant(np.linspace(1, 2, 6).reshape(2, 3, 1, 1, 1), "float32")), (0, 3))

    monkeypatch.setattr(staged_sums, "_LEAST_ELEMENTS", 2)
    x, gate = (rng.normal(size=(4, steps, 3)).astype("float32") for steps in (32, 1))
    assert_same_as_op_by_op(function, x, gate, backend=backend)


def test_a_row_reduction_follows_its_operand_into_a_finer_shape(backend, rng):
    def function(x):
        rows = ops.reshape(ops.tanh(x[:, ::2]), (-1, 12))
        return ops.softmax(rows * CHANNELS) @ ops.ones((12, 1))[:, :1] + ops.sum(rows, -1, keepdims=True)

    x = rng.normal(size=(5, 14, 3, 4)).astype("float32")
    assert (
        sum(i.op == "fused" and np.prod(i.attrs["shape"]) == x.size // 2 for i in program_of(function, x).instructions)
        == 1
    )
    np.testing.assert_allclose(compiled(function, x, backend=backend), function(constant(x)), atol=1e-5)


@pytest.mark.parametrize("seed", range(12))
def test_random_reshapes_between_elementwise_work(backend, seed):
    rng = np.random.default_rng(seed)
    tails = [(24,), (2, 12), (6, 4), (2, 3, 4), (4, 6), (1, 24), (2, 1, 3, 2, 2)]
    steps = [(tails[rng.integers(len(tails))], rng.integers(4), rng.integers(9)) for _ in range(6)]

    def function(x):
        y = x[:, 1:25]
        for tail, kind, pick in steps:
            y, axis = ops.reshape(y, (len(x), *tail)), 1 + pick % len(tail)
            ramp = constant(np.arange(tail[-1]) / 9, "float32")
            y = [y + ramp, ops.softmax(y, axis) * 3, y - ops.mean(y, (0, axis), keepdims=True), ops.tanh(y) * y][kind]
        return y + 1

    assert_same_as_op_by_op(function, rng.normal(size=(5, 26)).astype("float32"), backend=backend)


def test_a_dropout_mask_is_drawn_once_inside_the_kernel_that_uses_it(rng):
    def function(x, dy, key):
        kept = uniform(key[0], x.shape) > 0.3
        hidden = ops.where(kept, ops.softmax(x), 0) @ ops.ones((12, 12))
        return ops.where(kept, hidden * dy, 0)

    x = rng.normal(size=(40, 12)).astype("float32")
    kernels = [str(i.attrs["kernel"]) for i in passes(function, x, x, np.ones(40, "int64")) if i.op == "fused"]
    assert [("uniform" in kernel, "exp" in kernel) for kernel in kernels] == [(True, True), (False, False)]


def test_a_product_takes_in_the_transposes_around_it(backend, rng):
    def function(a, b):
        return ops.tanh(ops.transpose(ops.transpose(a) @ b))

    a, b = rng.normal(size=(20, 6)).astype("float32"), rng.normal(size=(20, 7)).astype("float32")
    assert [i.op for i in program_of(function, a, b).instructions] == ["matmul", "fused"]
    assert_same_as_op_by_op(function, a, b, backend=backend)


def test_a_kernel_writes_between_the_margins_of_a_padding(backend, rng):
    def function(x):
        y = ops.tanh(x)
        return ops.max_pool(ops.pad(y, [(0, 0), (0, 1), (2, 1), (0, 0)]), 2), ops.sum(y, (1, 2))

    x = rng.normal(size=(4, 5, 5, 6)).astype("float32")
    assert len(passes(function, x)) == 2
    assert_same_as_op_by_op(function, x, backend=backend)


def test_kernels_write_into_a_concatenation_even_through_a_reshape(backend, rng):
    def function(x):
        first = ops.concatenate([ops.reshape(f(x), (-1, 12)) for f in (ops.tanh, ops.softmax)], 1)
        return ops.concatenate([first, first - ops.mean(first, 0)], 1) @ ops.reshape(ops.arange(96.0), (48, 2))

    x = rng.normal(size=(4, 5, 12)).astype("float32")
    assert all(len(i.attrs["kernel"].expressions) > 1 for i in passes(function, x) if i.op == "fused")  # no mere copy
    assert_same_as_op_by_op(function, x, backend=backend)


@pytest.mark.parametrize("normalization", [ops.layer_normalization, ops.rms_normalization])
def test_a_gpu_sums_the_gradient_of_a_scale_while_it_goes_along_the_rows(backend, rng, monkeypatch, normalization):
    def function(x, dy):
        scale = CHANNELS * 2
        with GradientTape() as tape:
            tape.watch([x, scale])
            y = normalization(x, scale)
        dx, d_scale = tape.gradient(y, [x, scale], dy)
        return ops.reshape(dx, (len(x), -1)) @ ops.ones((60, 1)) + dx[:, 0, :1], d_scale

    monkeypatch.setattr(fuse, "_LEAST_SUMMED_ELEMENTS", 1)
    monkeypatch.setattr(pipeline, "fuse", lambda graph, _: fuse.fuse(graph, sums_columns=True))
    x, dy = rng.normal(size=(2, 4, 5, 12)).astype("float32")
    assert [len(i.attrs["kernel"].column_sums) for i in passes(function, x, dy) if i.op == "fused"][-1] == 1
    assert_same_as_op_by_op(function, x, dy, backend=backend)


def test_a_tiled_transpose_leaves_widening_to_its_reader(backend, rng):
    def function(x):
        return ops.tanh(ops.cast(ops.transpose(x, (0, 2, 1)), "float32"))

    x = rng.normal(size=(4, 64, 72)).astype("float16")
    assert [i.outputs[0].dtype for i in passes(function, x)] == ["float16", "float32"]
    assert_same_as_op_by_op(function, x, backend=backend)


def test_transposes_stay_where_moving_them_cancels_none(rng, monkeypatch):
    def function(x):
        y = ops.transpose(x, (0, 2, 1))
        return ops.tanh(ops.cast(y, "float32")) @ ops.ones((6, 2)), ops.exp(y) @ ops.ones((6, 2), "float16")

    graphs = []
    monkeypatch.setattr(pipeline, "observers", [lambda graph, stage: graphs.append(graph)])
    program_of(function, rng.normal(size=(4, 6, 8)).astype("float16"))
    assert max(sum(node.op is TRANSPOSE for node in graph.nodes) for graph in graphs) == 1


@pytest.mark.parametrize("spoiler", [1.0, np.inf, np.nan])
def test_one_pass_finds_the_largest_magnitude_and_whether_all_is_finite(backend, rng, spoiler):
    def function(a, b):
        return all_finite([a, b]), max_abs([b, a])

    a, b = rng.normal(size=(2, 30, 7)).astype("float32")
    b[17, 3] = spoiler
    assert len(passes(function, a, b)) == 1
    np.testing.assert_equal(compiled(function, a, b, backend=backend), (spoiler == 1, np.abs([a, b]).max()))


@pytest.mark.parametrize("spoiler", [65504.0, np.inf, np.nan])
@pytest.mark.parametrize("spoilt", [0, 1])
def test_the_bound_on_a_wide_product_also_shows_whether_it_is_finite(backend, rng, spoiler, spoilt):
    def function(a, b):
        product = stacked_matmul(a, b, (True, False), "float32")
        return all_finite([product]), max_abs([product])

    operands = rng.normal(size=(2, 8, 2304)).astype("float16")
    operands[spoilt, 5, 77] = spoiler
    assert [i.op for i in passes(function, *operands)] == ["max_abs"] * 2
    is_finite, bound = compiled(function, *operands, backend=backend)
    assert is_finite == np.isfinite(bound) == np.isfinite(spoiler)


@pytest.mark.parametrize(
    ("shape", "size", "stride", "padding"),
    [
        ((6, 12, 12), 2, 2, "valid"),
        ((6, 11, 9), 3, 2, "same"),
        ((1, 5, 4), 4, 4, "valid"),
        ((4, 6, 4, 6), 2, 2, "valid"),
    ],
)
def test_a_relu_and_a_bias_get_their_gradients_on_the_pooled_image(backend, rng, shape, size, stride, padding):
    def function(x):
        with GradientTape() as tape:
            tape.watch([x, CHANNELS])
            y = ops.max_pool(ops.relu(x + (CHANNELS - 1)), size, stride, padding) ** 2
        return tape.gradient(y, [x, CHANNELS])

    x = rng.normal(size=(*shape, 12)).astype("float32")
    kernels = [str(i.attrs["kernel"]) for i in passes(function, x) if i.op == "fused"]
    assert not any("greater" in kernel or "relu" not in kernel for kernel in kernels)
    assert_same_as_op_by_op(function, x, backend=backend)


@pytest.mark.parametrize("has_skip", [False, True])
def test_a_pool_takes_in_the_bias_and_relu_of_a_convolution(backend, rng, has_skip):
    kernel = constant(rng.normal(size=(3, 3, 12, 12)) / 10, "float32")

    def function(x):
        with GradientTape() as tape:
            tape.watch([x, kernel, CHANNELS])
            y = ops.relu(ops.conv(x, kernel, padding="same") + (CHANNELS - 1.5))
            loss = ops.sum(ops.max_pool(y, 2) ** 2) + (ops.sum(y * x) if has_skip else 0)
        return loss, tape.gradient(loss, [x, kernel, CHANNELS])

    x = rng.normal(size=(6, 8, 10, 12)).astype("float32")
    assert any(i.op == "fused" for i in passes(function, x)) == has_skip
    assert_same_as_op_by_op(function, x, backend=backend)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_such_a_pool_breaks_ties_as_the_separate_ops_do(backend, rng, dtype):
    """The ReLU makes some cells equal, and so does rounding once the large bias is added."""
    kernel, bias = constant(rng.normal(size=(3, 3, 16, 16)) / 4096, dtype), constant(np.tile([0, 4], 8), dtype)

    def pooled(image):
        with GradientTape() as tape:
            tape.watch(image)
            y = ops.relu(ops.cast(image, dtype) + bias)
            largest = ops.cast(ops.max_pool(y, 2), "float32")
        return ops.cast(image, "float32"), largest, ops.cast(tape.gradient(largest, y), "float32")

    def function(x):
        return pooled(ops.conv(ops.cast(x, dtype), kernel, padding="same"))

    x = rng.normal(size=(3, 6, 8, 16)).astype("float32")
    assert "rectified_max_pool" in [i.op for i in program_of(function, x).instructions]
    found = compiled(function, x, backend=backend)
    np.testing.assert_equal(list(found), list(map(np.asarray, pooled(constant(found[0])))))


def test_the_first_rows_of_a_result_are_read_where_they_lie(backend, rng):
    def function(x):
        y = ops.transpose(x) @ x
        return y[:5] @ y, y[3:] @ y

    x = rng.normal(size=(7, 12)).astype("float32")
    copies = [i for i in program_of(function, x).instructions if i.op == "fused"]
    assert [i.outputs[0].shape for i in copies] == [(9, 12)]
    assert_same_as_op_by_op(function, x, backend=backend)


def test_the_quick_functions_of_a_gpu_are_accurate(backend, rng):
    x = (rng.normal(size=20_000) * 10 ** rng.uniform(-6, 1, 20_000)).astype("float32")
    exp, sigmoid, erf = compiled(lambda x: (ops.exp(x), ops.sigmoid(x), ops.erf(x)), x, backend=backend)
    wide = x.astype("float64")
    rounding = 2.0**-23 * (3 + np.abs(wide))  # of the result, and what that of the argument would cause
    assert (np.abs(exp / np.exp(wide) - 1) < rounding).all()
    assert (np.abs(sigmoid * (1 + np.exp(-wide)) - 1) < rounding).all()
    np.testing.assert_allclose(erf, ops.erf(constant(wide, "float64")), rtol=0, atol=3e-7)


def test_a_product_is_written_straight_into_the_output(backend):
    def function(x):
        y = ops.reshape(x @ constant(np.eye(12)[::-1], "float32"), (len(x), 3, 4))
        return y, ops.reshape(y, (len(x), 12))

    x = np.random.default_rng(0).normal(size=(7, 12)).astype("float32")
    assert [i.op for i in passes(lambda x: function(x)[0], x)] == ["matmul"]
    assert_same_as_op_by_op(function, x, backend=backend)
