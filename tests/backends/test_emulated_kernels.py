"""The CUDA kernels' own source, run on the CPU, against NumPy. A few cases are quick, and the rest marked `kernels`."""

from functools import partial

import numpy as np
import pytest

from mirrored.backends.cuda import handwritten
from mirrored.backends.cuda.generated.short_rows import JOINING_KERNEL
from mirrored.backends.cuda.launches import KernelLaunch, pack, source_of
from mirrored.backends.numpy import backend as numpy_backend
from mirrored.compiler import pipeline
from mirrored.compiler.fuse import fuse
from mirrored.compiler.program import Buffer, Slot
from mirrored.graph import convolution
from mirrored.graph.sorting import ARGSORT, sorting_order
from mirrored.graph.tensor import constant
from mirrored.graph.window import Window
from tests.backends.kernel_cases import CASES, hard_to_sort, operands
from tests.backends.test_cuda_kernels import assert_close
from tests.emulator import COMPILER, Emulator, KernelFaultError
from tests.helpers import compiled

pytestmark = pytest.mark.skipif(not COMPILER, reason="it needs g++")
QUICK = ("depthwise-strided-float16", "sort-5000-float16")


@pytest.fixture(scope="module")
def emulator(tmp_path_factory):
    return Emulator(tmp_path_factory.mktemp("emulator"))


@pytest.fixture
def emulated(emulator, monkeypatch):
    """As `compiled`, with the instructions that have these ops run by their CUDA kernels."""
    usual = numpy_backend.bind

    def run(function, *arrays, ops=handwritten.LAUNCHERS):
        emulator.launched.clear()
        with monkeypatch.context() as patch:
            patch.setattr(numpy_backend, "bind", lambda i, *rest: (emulator.bind if i.op in ops else usual)(i, *rest))
            results = compiled(function, *arrays)
        assert emulator.launched
        return results

    return run


def slow_unless(quick, *values):
    return pytest.param(*values, marks=() if quick else pytest.mark.kernels)


HANDWRITTEN = (
    "depthwise",
    "sort",
    "decoding",
    "update",
    "pcg",
    "pool",
    "lookup",
    "scatter",
    "finite",
    "magnitude",
    "dense-10",
    "conv-grouped",
    "conv-thin",
)


@pytest.mark.parametrize("name", [slow_unless(name in QUICK, name) for name in CASES if name.startswith(HANDWRITTEN)])
def test_a_handwritten_kernel_matches_numpy(emulated, name):
    function, arrays = CASES[name][0], operands(name)
    assert_close(emulated(function, *arrays), compiled(function, *arrays))


@pytest.mark.kernels
@pytest.mark.parametrize(
    "name",
    [
        "views",
        "counting",
        "odd-rows-1001",
        "odd-rows-5002",
        "unary-float32",
        "row-tails-float16",
        "softmax-(33, 10)-float32",
        "normalize-(4, 6, 5, 8)-float16",
        "reduce-(20000, 64)-0-float16",
        "uniform",
        "transpose-132",
        "transpose-slice",
        "transpose-apart",
        "transpose-reversed",
        "reduce-(3000, 10)-0-float16",
        "normalize-(8, 20, 256)-float16",
        "attention-options-40-float16",
    ],
)
def test_a_generated_kernel_matches_numpy(emulated, name):
    function, arrays = CASES[name][0], operands(name)
    assert_close(emulated(function, *arrays, ops=["fused"]), compiled(function, *arrays))


@pytest.mark.kernels
@pytest.mark.parametrize("name", [name for name in CASES if name.startswith("column-sums")])
def test_a_kernel_along_the_rows_also_sums_the_columns(emulated, emulator, name, monkeypatch):
    function, arrays = CASES[name][0], operands(name)
    apart = compiled(function, *arrays)
    monkeypatch.setattr(pipeline, "fuse", lambda graph, _: fuse(graph, sums_columns=True))  # as for a GPU
    assert_close(compiled(function, *arrays), apart)
    assert_close(emulated(function, *arrays, ops=["fused"]), apart)
    assert JOINING_KERNEL in emulator.launched


@pytest.mark.parametrize("seed", [slow_unless(seed == 0, seed) for seed in range(30)])
def test_a_random_depthwise_convolution_matches_the_grouped_one(emulated, seed):
    rng = np.random.default_rng(seed)
    size, strides, dilation = (tuple(rng.integers(1, most + 1, 2).tolist()) for most in (11, 4, 4))
    padding, dtype = str(rng.choice(["valid", "same", "causal"])), str(rng.choice(["float32", "float64"]))
    least = (np.array(size) - 1) * dilation if padding == "valid" else 0
    image = tuple((least + rng.integers(1, (8, 40))).tolist())
    window, channels = Window.over(image, size, strides, padding, dilation), int(rng.choice([2, 3, 4, 12]))
    x = rng.normal(size=(rng.integers(1, 4), *image, channels)).astype(dtype)
    filters = rng.normal(size=(channels * rng.choice([1, 1, 3]), *size, 1)).astype(dtype)
    dy = rng.normal(size=(len(x), *window.result, len(filters))).astype(dtype)

    def directions(x, filters, dy):
        how = {"window": window, "groups": channels}
        gradients = convolution.conv_input_grad(dy, filters, **how), convolution.conv_filter_grad(x, dy, **how)
        return convolution.conv(x, filters, **how), *gradients

    grouped = [y.numpy() for y in directions(*(constant(array, dtype) for array in (x, filters, dy)))]  # not rewritten
    assert_close(emulated(directions, x, filters, dy), grouped)
    assert_close(compiled(directions, x, filters, dy), grouped)


@pytest.mark.parametrize("seed", [slow_unless(seed < 2, seed) for seed in range(20)])
def test_a_random_sort_matches_the_network(emulated, seed):
    rng = np.random.default_rng(seed)
    size = int(rng.integers(1, (100, 15_000)[seed % 2]))
    x = hard_to_sort(rng, (rng.integers(1, 2 + 9000 // size), size), "float16")
    how = {"descending": bool(rng.integers(2)), "count": int(rng.choice([1, size, rng.integers(1, size + 1)]))}
    (wanted,) = ARGSORT.decomposition(constant(x, "float16"), **how)
    np.testing.assert_array_equal(emulated(partial(sorting_order, **how), x), wanted)
    np.testing.assert_array_equal(compiled(partial(sorting_order, **how), x), wanted)


FAULTY = """
struct Args { float* x; };
KERNEL past_the_end(const Args a, char*) { a.x[threadIdx.x + 1] = 0; }
KERNEL misaligned(const Args a, char*) { if (!threadIdx.x) put(a.x, fetch<4>(a.x + 1)); }
KERNEL no_barrier(const Args a, char*) {
  __shared__ float shared[64];
  shared[threadIdx.x] = 1;
  a.x[threadIdx.x] = shared[63 - threadIdx.x];
}
KERNEL half_a_shuffle(const Args a, char*) { if (threadIdx.x % 2) a.x[0] = __shfl_xor_sync(~0u, 1.0f, 1); }
"""


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("past_the_end", "AddressSanitizer"),
        ("misaligned", "misaligned address"),
        ("no_barrier", "order of its threads"),
        ("half_a_shuffle", "part of a warp"),
    ],
)
def test_the_emulator_finds_a_fault(emulator, name, words):
    x = Buffer.dense(0, Slot("input"), (64,), "float32")

    def plan(address):
        return [KernelLaunch(source_of() + FAULTY, name, (1, 1), (64, 1), pack(address(x)))]

    with pytest.raises(KernelFaultError, match=words):
        emulator.run(plan, {x: np.zeros(x.nbytes, "uint8")}, [x])
