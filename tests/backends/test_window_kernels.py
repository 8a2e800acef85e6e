"""The kernels for convolutions and pools, on random windows, against NumPy: on the CPU, and on a card."""

from functools import partial

import numpy as np
import pytest

from mirrored import ops
from mirrored.backends.cuda import handwritten
from mirrored.backends.cuda.handwritten import conv_tiles, filter_tiles, image_tiles, strips
from mirrored.backends.numpy import backend as numpy_backend
from mirrored.graph import convolution, folding, pooling
from mirrored.graph.elementwise import cast
from mirrored.graph.tensor import constant
from mirrored.graph.trace import emit_many
from mirrored.graph.window import Window
from tests.backends.kernel_cases import with_gradients
from tests.backends.test_cuda_kernels import assert_close
from tests.emulator import COMPILER, Emulator
from tests.helpers import compiled, program_of

SEEDS = range(8)


@pytest.fixture(scope="module")
def emulator(tmp_path_factory):
    return Emulator(tmp_path_factory.mktemp("emulator"), (8, 0))


@pytest.fixture(params=[pytest.param("cpu", marks=pytest.mark.kernels), pytest.param("gpu", marks=pytest.mark.gpu)])
def by_kernels(request, emulator, monkeypatch):
    """As `compiled`, by the handwritten kernels."""
    if request.param == "gpu":
        return partial(compiled, backend="gpu")
    if not COMPILER:
        pytest.skip("it needs g++")
    usual, ops = numpy_backend.bind, set(handwritten.LAUNCHERS) - {"matmul"}

    def run(function, *arrays):
        with monkeypatch.context() as patch:
            patch.setattr(numpy_backend, "bind", lambda i, *rest: (emulator.bind if i.op in ops else usual)(i, *rest))
            return compiled(function, *arrays)

    return run


def random_window(rng, largest, room):
    """Up to that size, over an image with so much `room` for it to move. Each axis is strided or dilated."""
    size, gaps = rng.integers(1, np.add(largest, 1), len(room)), rng.integers(1, 4, len(room))
    strides, dilation = np.where(rng.random(len(room)) < 0.6, [gaps, gaps**0], [gaps**0, gaps])
    image, (before, after) = (size - 1) * dilation + rng.integers(1, room), rng.integers(0, size + 1, (2, len(room)))
    return Window(*(tuple(field.tolist()) for field in (image, size, strides, dilation, before, after)))


def check_directions(run, rng, window, ins, outs, groups, dtype):
    shapes = (3, *window.image, ins), (outs, *window.size, ins // groups), (3, *window.result, outs)
    arrays, how = [rng.normal(size=shape).astype(dtype) for shape in shapes], {"window": window, "groups": groups}

    def directions(x, filters, dy):
        gradients = convolution.conv_input_grad(dy, filters, **how), convolution.conv_filter_grad(x, dy, **how)
        return convolution.conv(x, filters, **how), *gradients

    unrewritten = [y.numpy() for y in directions(*(constant(array, dtype) for array in arrays))]
    assert_close(run(directions, *arrays), unrewritten)


@pytest.mark.parametrize("seed", SEEDS)
def test_depthwise_strips(by_kernels, seed, monkeypatch):
    rng = np.random.default_rng(seed)
    if seed % 2:  # as if the batch were large, so that a thread takes several images
        monkeypatch.setattr(strips, "PROCESSORS", 0.02)
    channels, dtype = int(rng.choice([2, 3, 12, 60])), str(rng.choice(["float16", "float32"]))
    check_directions(by_kernels, rng, random_window(rng, 5, (30, 14)), channels, channels, channels, dtype)


@pytest.mark.parametrize("seed", SEEDS)
def test_thin_convolutions(by_kernels, seed):
    rng = np.random.default_rng(seed)
    window = random_window(rng, (2, 4, 7)[seed % 2 :], (3, 4, 40)[seed % 2 :])
    check_directions(by_kernels, rng, window, int(rng.integers(1, 4)), 8, 1, str(rng.choice(["float16", "float32"])))


@pytest.mark.parametrize(("ins", "outs", "groups"), [(8, 8, 1), (40, 24, 1), (16, 48, 2), (48, 48, 12), (72, 48, 3)])
@pytest.mark.parametrize("rank", [2, 3])
def test_convolutions_in_tiles(by_kernels, ins, outs, groups, rank, monkeypatch):
    monkeypatch.setattr(image_tiles, "_FEW_PIXELS", 0)
    rng = np.random.default_rng(ins + rank)
    window = random_window(rng, (7, 7), (10, 20)) if rank == 2 else random_window(rng, 3, (3, 5, 10))
    check_directions(by_kernels, rng, window, ins, outs, groups, "float16")


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("ins", "outs", "groups"),
    [(8, 24, 1), (16, 96, 1), (48, 8, 1), (32, 32, 1), (80, 80, 20), (48, 24, 3), (72, 72, 3)],
)
def test_small_windows_over_narrow_groups(by_kernels, ins, outs, groups, seed, monkeypatch):
    rng = np.random.default_rng([ins, seed])
    monkeypatch.setattr(image_tiles, "_FEW_PIXELS", 0)
    for launcher in (conv_tiles, filter_tiles):
        monkeypatch.setattr(launcher, "PROCESSORS", 1)  # so that a block has several tiles
    check_directions(by_kernels, rng, random_window(rng, 3, (20, 24)), ins, outs, groups, "float16")


def test_a_first_layer_with_a_large_window(by_kernels, rng, monkeypatch):
    monkeypatch.setattr(image_tiles, "_FEW_PIXELS", 0)
    check_directions(by_kernels, rng, Window.over((30, 37), (7, 7), (2, 2), "same"), 3, 64, 1, "float16")


@pytest.mark.parametrize("padding", ["valid", "same", "causal"])
@pytest.mark.parametrize(
    ("size", "strides", "channels"), [((7, 6), (2, 2), 3), ((8, 9), (3, 3), 1), ((1, 40), (1, 4), 4)]
)
def test_folding_keeps_the_results(size, strides, channels, padding, rng):
    for extra in range(4):
        window = Window.over((size[0] + 5 + extra, size[1] + 8 - extra), size, strides, padding)
        assert folding.is_worth_folding(constant(np.ones(channels), "float16"), window)
        check_directions(compiled, rng, window, channels, 8, 1, "float16")


@pytest.mark.parametrize(("channels", "dtype", "calls"), [(16, "float16", 0), (16, "float32", 2), (64, "float16", 2)])
def test_narrow_convolutions_do_not_go_to_cudnn(machine, channels, dtype, calls):
    record, x = machine(1, capability=(9, 0)), np.ones((4, 32, 32, channels), dtype)
    window = Window.over((32, 32), (3, 3), (1, 1), "same")
    compiled(lambda x: convolution.conv(x, convolution.conv_filter_grad(x, x, window), window), x, backend="gpu")
    assert len(record.library_calls) == calls


@pytest.mark.parametrize("seed", SEEDS)
def test_pools(by_kernels, seed):
    rng = np.random.default_rng(seed)
    size, strides, room = rng.integers(1, 6, (3, 2 + seed % 2))
    window = Window.over(*(tuple(v.tolist()) for v in (size + room, size, strides)), str(rng.choice(["valid", "same"])))
    x = rng.integers(-3, 4, (2, *window.image, rng.choice([3, 8]))).astype("float16")  # with many ties

    def pools(x):
        return [with_gradients(partial(pool, window=window))(x) for pool in (pooling.max_pool, pooling.average_pool)]

    assert_close(by_kernels(pools, x), compiled(pools, x))


@pytest.mark.parametrize(("dtype", "channels"), [("float16", 16), ("bfloat16", 6), ("float32", 3), ("float64", 4)])
def test_a_rectified_pool(by_kernels, rng, dtype, channels):
    def pool(x, bias):
        window = Window.over(x.shape[1:3], (3, 2), (2, 2), "same")
        return emit_many(pooling.RECTIFIED_MAX_POOL, [cast(x, dtype), cast(bias[0], dtype)], window=window, dtype=dtype)

    x, bias = rng.normal(size=(3, 7, 9, channels)) / 100, np.tile([0, 8, -0.01], (3, 6))[:, :channels]
    x, bias = x.astype("float32"), bias.astype("float32")  # from float64, a card rounds to 16 bits in two steps
    x[1, 2, 3, 0] = np.nan
    for got, wanted in zip(by_kernels(pool, x, bias), compiled(pool, x, bias), strict=True):
        np.testing.assert_array_equal(got.astype("float64"), wanted.astype("float64"))


def test_a_pool_passes_on_a_nan(by_kernels):
    x = np.arange(32, dtype="float32").reshape(1, 2, 2, 8)
    x[0, 0, 0, 0] = x[0, 1, 1, 1] = np.nan
    np.testing.assert_array_equal(by_kernels(partial(ops.max_pool, pool_size=2), x), x.max((1, 2), keepdims=True))


@pytest.mark.parametrize("seed", range(4))
def test_the_rewrites_keep_the_results(seed):
    rng = np.random.default_rng(seed)
    window, point = random_window(rng, 3, (4, 4, 4)), Window.over((3, 4), (1, 1), (1, 1), "same")
    for how in (window, 4, 8, 4), (window, 3, 5, 1), (window, 8, 4, 2), (point, 5, 3, 1):
        check_directions(compiled, rng, *how, "float64")
    check_directions(compiled, rng, Window.over((6, 5), (3, 3), (1 + seed % 2, 1), "same"), 45, 5, 1, "float16")


@pytest.mark.parametrize(("size", "channels", "calls"), [(1, 16, ["matmul"]), (16, 3, ["patches", "matmul"])])
def test_windows_that_do_not_overlap_make_a_plain_product(size, channels, calls):
    x, kernel = np.ones((2, 32, 32, channels), "float16"), np.ones((size, size, channels, 24), "float16")
    program = program_of(lambda x, kernel: ops.conv(x, kernel, size) + 1, x, kernel)
    assert [instruction.op for instruction in program.instructions] == [*calls, "fused"]
