"""Devices, streams and slices on real cards, with users' CuPy code."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import mirrored
from mirrored import MirroredStrategy
from tests.devices.workloads import small_data, small_model
from tests.test_promises import assert_close, assert_mirrored, dense, residual, train

pytestmark = pytest.mark.gpu


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


@pytest.fixture
def pair():
    gpus = mirrored.list_devices("gpu")
    return gpus[-2:] if len(gpus) > 1 else gpus[0].split(2)


def test_cupy_works_on_the_device_and_its_stream(cupy, rng):
    a = rng.normal(size=(64, 64)) + 20 * np.eye(64)
    for gpu in mirrored.list_devices("gpu"):
        there = gpu.put(a)
        for _ in range(2):  # the stream outlives CuPy's wrappers of it
            with gpu:
                assert (cupy.cuda.Device().id, cupy.cuda.get_current_stream().ptr) == (gpu.index, gpu.stream.ptr)
                product = cupy.linalg.inv(there) @ there
            assert cupy.cuda.get_current_stream(gpu.index).ptr == 0
        assert there.device.id == product.device.id == gpu.index
        np.testing.assert_allclose(mirrored.device("cpu").put(product), np.eye(64), atol=1e-10)
        np.testing.assert_array_equal(gpu.put(there).get(), a)
        assert 0 < gpu.memory_free < gpu.memory_total


def test_work_for_two_devices_can_be_interleaved(cupy, pair, rng):
    arrays = [rng.normal(size=1 << 20) for _ in pair]
    there = [device.put(array) for device, array in zip(pair, arrays, strict=True)]
    for _ in range(20):
        for number, device in enumerate(pair):
            with device:
                there[number] = cupy.sin(there[number]) + number
            arrays[number] = np.sin(arrays[number]) + number
    mirrored.synchronize()
    assert all(device.stream.done for device in pair)
    assert_close([array.get() for array in there], arrays, 1e-9)


def test_two_threads_train_at_once(pair):
    models = [small_model() for _ in range(4)]
    for model, twin in zip(models[:2], models[2:], strict=True):
        twin.set_weights(model.get_weights())

    def work(model, device):
        with device:
            model.fit(*small_data(), 8, epochs=20, shuffle=False, verbose=0)
        return model.get_weights()

    with ThreadPoolExecutor(2) as threads:
        for got, twin in zip(list(threads.map(work, models[:2], pair)), models[2:], strict=True):
            assert_close(got, work(twin, mirrored.device("cpu")))


def test_a_model_runs_on_a_cupy_stream(cupy):
    gpu = mirrored.device("gpu")
    with gpu:
        stream = cupy.cuda.Stream(non_blocking=True)
    with mirrored.device(gpu, stream) as device:
        assert cupy.cuda.get_current_stream().ptr == stream.ptr
    assert_close(train(dense, device)[1], train(dense, mirrored.device("cpu"))[1])
    stream.synchronize()


@pytest.mark.filterwarnings("error:The driver would not capture")
@pytest.mark.parametrize(("count", "build"), [(2, residual), (4, dense)])
def test_slices_train_in_one_graph(count, build):
    model, got = train(build, MirroredStrategy(mirrored.device("gpu").split(count)))
    assert_close(got, train(build, mirrored.device("cpu"))[1])
    assert_mirrored(model, count)


def test_slices_have_their_own_processors(cupy):
    source = 'extern "C" __global__ void mark(int* seen) { int n; asm("mov.u32 %0, %%smid;" : "=r"(n)); seen[n] = 1; }'
    kernel, used = cupy.RawKernel(source, "mark"), []
    for part in mirrored.device("gpu").split(2):
        with part:
            seen = cupy.zeros(1024, "int32")
            kernel((1 << 14,), (256,), (seen,))
            used.append(set(np.flatnonzero(seen.get())))
    assert all(used)
    assert not used[0] & used[1]


def test_release_memory_empties_cupys_cache(cupy):
    gpu = mirrored.device("gpu")
    gpu.put(np.zeros(64 << 20, "uint8"))
    with gpu:
        before = cupy.get_default_memory_pool().total_bytes()
        mirrored.release_memory()
        assert cupy.get_default_memory_pool().total_bytes() <= before - (64 << 20)
