"""Every CUDA kernel against the NumPy back end, and, with no GPU, through the compiler."""

import re
from importlib import resources
from unittest import mock

import numpy as np
import pytest

from mirrored import config, device, tree
from mirrored.backends.cuda import handwritten, spot_check_launches
from mirrored.backends.cuda.generated import operators
from mirrored.backends.cuda.handwritten import targeted
from mirrored.backends.cuda.launches import KernelLaunch, Target
from mirrored.backends.cuda.planning import plan_calls
from mirrored.backends.numpy.backend import NumpyBackend
from mirrored.graph.indexing import scatter_add
from mirrored.runtime.function import Function
from tests.backends import recurrence_cases
from tests.backends.kernel_cases import CASES, ELEMENTWISE, operands
from tests.emulator import KERNEL
from tests.helpers import compiled, program_of

# Of the largest value. A half may be rounded the other way at each of a few steps.
TOLERANCE = {"float64": 1e-12, "float32": 1e-5, "float16": 4 * 2**-11, "bfloat16": 4 * 2**-8}


def assert_matches_numpy(name):
    arrays = operands(name)
    assert_close(compiled(CASES[name][0], *arrays, backend="gpu"), compiled(CASES[name][0], *arrays))


def assert_close(got, wanted):
    for number, (a, b) in enumerate(zip(tree.flatten(got), tree.flatten(wanted), strict=True)):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        tolerance, a, b = TOLERANCE.get(b.dtype.name, 0), a.astype("float64"), b.astype("float64")
        largest = np.abs(b[np.isfinite(b)]).max(initial=0)
        np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * largest, err_msg=f"result {number}")


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_matches_numpy(name):
    assert_matches_numpy(name)


@pytest.mark.gpu
@pytest.mark.parametrize("name", [name for name in CASES if name.startswith(("conv", "matmul", "dense"))])
def test_our_fallback_matches_numpy(name, monkeypatch):
    from mirrored.backends.cuda import libraries

    monkeypatch.setattr(libraries, "_LIBRARIES", {})
    assert_matches_numpy(name)


@pytest.mark.gpu
def test_choices_made_by_timing_are_kept_and_repeat(rng, tmp_path, monkeypatch):
    from mirrored.backends.cuda import libraries, tuning

    monkeypatch.setenv("MIRRORED_CACHE", str(tmp_path))
    config.set_autotune(True)
    a, b = (rng.normal(size=shape).astype("float32") for shape in ((256, 8192), (8192, 512)))
    first = compiled(lambda a, b: a @ b, a, b, backend="gpu")
    np.testing.assert_allclose(first, a.astype("float64") @ b, atol=2e-3)
    libraries.findings().kernels.clear()
    monkeypatch.setattr(tuning, "_fastest", lambda *_: pytest.fail("timed again"))
    np.testing.assert_array_equal(compiled(lambda a, b: a @ b, a, b, backend="gpu"), first)


@pytest.mark.gpu
@pytest.mark.filterwarnings("error:The driver would not capture")
@pytest.mark.parametrize("sliced", [False, True])
def test_a_memset_still_zeroes_as_a_kernel(sliced, rng, monkeypatch):
    from mirrored.backends.cuda import memsets

    replaced, replace = [], memsets._replace
    monkeypatch.setattr(memsets, "_replace", lambda *arguments: replaced.append(replace(*arguments)))
    devices = tuple(device("gpu").split(2)) if sliced else (device("gpu"),)
    function = Function(lambda data: scatter_add(*data, size=5), devices)
    for _ in range(3):  # sums that were not cleared would pile up
        rows, indices = rng.integers(1, 9, (2, 6, 4)).astype("float32"), rng.integers(0, 5, (2, 6), "int32")
        np.testing.assert_array_equal(function((rows, indices)), np.eye(5)[indices].swapaxes(1, 2) @ rows)
    assert len(replaced) == len(devices)


def launches_of(name, capability=(9, 0)):
    def has_kernel(_, node):
        return node.op.evaluate is not None or targeted.has_kernel(node, capability)

    with mock.patch.object(NumpyBackend, "has_kernel", has_kernel):
        program = program_of(CASES[name][0], *operands(name))
    calls = plan_calls(program, lambda buffer: 0, lambda _: None, [Target(capability)])
    return [call for _, call in calls if isinstance(call, KernelLaunch)]


def test_every_elementwise_primitive_has_an_expression():
    assert set(operators.EXPRESSIONS) == ELEMENTWISE - {"broadcast"}


def test_generated_kernels_are_named_after_what_they_compute():
    assert launches_of("large-pointwise")[0].name == "pointwise_multiply_add_float32"
    assert launches_of("reduce-(3000, 10)-0-float16")[0].name.startswith("column_reduction_sum_")
    assert re.match("row_reduction_max_subtract_exp_sum_", launches_of("softmax-(33, 10)-float16")[0].name)
    assert all(len(launch.name) < 90 for launch in launches_of("unary-float32"))


def test_the_cases_reach_every_handwritten_kernel():
    files = (resources.files("mirrored.backends.cuda") / "kernels").iterdir()
    written = {name for file in files for name in re.findall(KERNEL, file.read_text())}
    reached = {launch.name for name in CASES if "float16" in name for launch in launches_of(name)}
    reached |= {launch.name for launch in recurrence_cases.launches_of(recurrence_cases.SMALL[0])}
    # Those of `fit`, `Timeline`, the exchange through the host, and graphs.
    others = {"gather_batch", "pause_stream", "copy_words", "zero_bytes", "set_condition"}
    others.add("scatter_to_rows")  # which only programs for GPUs have: see test_sparse_rows.py
    assert written - reached == others | set(KERNEL.findall(spot_check_launches.source()))


@pytest.mark.parametrize(
    ("capability", "names"),
    [
        ((7, 5), ("unary-float16", "unary-int32", "binary-bfloat16", "binary-int64", "casts-float64", "uniform")),
        ((7, 5), ("attention-causal-float16",)),
        ((9, 0), ("attention-options-40-float16",)),
        ((9, 0), ("views", "many-tasks", "reduce-(20000, 64)-0-float32", "normalize-(8, 20, 256)-float16")),
        (
            (7, 5),
            (
                "transpose-float16",
                "lookup-16-float16",
                "sort-5000-float16",
                "pool-wide",
                "conv-thin-float16",
                "reduce-int64",
            ),
        ),
        (
            (9, 0),
            (
                "transpose-bfloat16",
                "finite-bfloat16",
                "scatter-int",
                "depthwise-7x7-bfloat16",
                "conv-plain-bfloat16",
                "dense-64-bfloat16",
                "conv-volume-strided-float16",
            ),
        ),
    ],
)
def test_kernels_compile(names, capability, tmp_path, monkeypatch):
    pytest.importorskip("cuda.bindings")
    from mirrored.backends.cuda import nvrtc

    monkeypatch.setenv("MIRRORED_CACHE", str(tmp_path))
    launches = [launch for name in names for launch in launches_of(name, capability)] + [handwritten.pause(1)]
    binaries = nvrtc.compile_all([handwritten.batch_source(), *(launch.source for launch in launches)], capability)
    assert all(launch.name.encode() in binaries[launch.source] for launch in launches)


@pytest.mark.kernels
@pytest.mark.parametrize("capability", [(6, 1), (7, 5), (12, 0)], ids=["Pascal", "Turing", "Blackwell"])
def test_every_kernel_compiles(capability, tmp_path, monkeypatch):
    from mirrored.backends.cuda import nvrtc

    if capability < nvrtc.oldest_capability():
        pytest.skip("it needs the NVRTC of CUDA 12")
    monkeypatch.setenv("MIRRORED_CACHE", str(tmp_path))
    launches = [launch for name in CASES for launch in launches_of(name, capability)] + [handwritten.pause(1)]
    sources = [handwritten.batch_source(), handwritten.bytes_source(), *(launch.source for launch in launches)]
    binaries = nvrtc.compile_all([*sources, spot_check_launches.source()], capability)
    assert all(binary.startswith(b"\x7fELF") for binary in binaries.values())  # machine code, and not just PTX
    assert all(launch.name.encode() in binaries[launch.source] for launch in launches)


def test_small_batches_share_their_kernels_and_so_do_large_ones(rng):
    function, weight = CASES["normalize-(40, 9, 9, 32)-float16"][0], np.ones(32, "float32")

    def sources(rows):
        program = program_of(function, np.ones((rows, 9, 9, 32), "float16"), weight, weight)
        calls = plan_calls(program, lambda buffer: 0, lambda _: None)
        return {call.source for _, call in calls if isinstance(call, KernelLaunch)}

    assert sources(7) == sources(40) == sources(333)
    assert sources(500) == sources(1000) == sources(7777)
