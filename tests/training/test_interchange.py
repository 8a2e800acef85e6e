"""Sharing GPU memory with other libraries, through DLPack and the CUDA Array Interface."""

import ctypes
import gc
import importlib
import os
import subprocess
import sys
from importlib.metadata import entry_points
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

import mirrored
from mirrored import layers

pytest.importorskip("cuda.bindings")
driver = importlib.import_module("mirrored.backends.cuda.driver")


@pytest.fixture
def x(rng):
    return rng.normal(size=(8, 4)).astype("float32")


def dense_on(scope):
    with scope:
        return mirrored.Sequential([mirrored.Input((4,)), layers.Dense(3)])


def expected_of(model, x):
    kernel, bias = model.get_weights()
    return x @ kernel + bias


def call_without_the_host(model, array):
    """Fails if values go up to the card or down from it. The first call uploads the weights."""
    from mirrored.backends.cuda.backend import CudaBackend

    model(array)
    moves = dict.fromkeys(("write", "upload", "download"), mock.Mock(side_effect=AssertionError))
    with mock.patch.multiple(CudaBackend, **moves):
        y = model(array)
    moves["write"].assert_not_called()
    return y


def use(fake, stream, address, nbytes, writes):
    """Another library's kernel. The fake driver fails the test if it races with ours."""
    from tests.fake_driver.kernels import Work

    with stream.context:
        fake.driver.launch(stream.handle, Work("another library", [(address, nbytes, writes)]))


class Foreign:
    """An array that has only the CUDA Array Interface, and that a stream of its own is still writing."""

    def __init__(self, fake, values, card, offset=0, strides=None):
        context = driver.context_of(mirrored.device(card))
        self.memory, self.stream = driver.DeviceMemory(context, values.nbytes + offset), driver.Stream(context)
        self.span = self.memory.address + offset, values.nbytes
        ctypes.memmove(self.span[0], values.ctypes.data, values.nbytes)
        use(fake, self.stream, *self.span, writes=True)
        self.__cuda_array_interface__ = {"version": 3, "shape": values.shape, "typestr": values.dtype.str}
        self.__cuda_array_interface__ |= {"data": (self.span[0], False), "strides": strides}
        self.__cuda_array_interface__["stream"] = int(self.stream.handle)


def test_a_result_is_ready_for_any_stream_and_its_memory_is_not_reused(machine, x):
    fake = machine(2, computes=True)
    model = dense_on(mirrored.device(1))
    interface = (y := model(x)).__cuda_array_interface__
    (address, is_read_only), stream = interface.pop("data"), driver.Stream(driver.context_of(mirrored.device(1)))
    assert (interface, is_read_only) == ({"version": 3, "shape": (8, 3), "typestr": "<f4", "stream": None}, False)
    assert y.__dlpack_device__() == (2, 1)
    use(fake, stream, address, 96, writes=False)
    np.testing.assert_allclose(fake.bytes_at(address).view("float32").reshape(8, 3), expected_of(model, x), atol=1e-5)
    del y
    model(x + 1)  # which would race with that kernel, if it wrote there


def test_an_array_is_read_where_it_lies_and_is_free_after_the_call(machine, x):
    fake = machine(2, computes=True)
    model, array = dense_on(mirrored.device(1)), Foreign(fake, x, card=1, offset=4)
    y = call_without_the_host(model, array)
    use(fake, array.stream, *array.span, writes=True)
    np.testing.assert_allclose(y, expected_of(model, x), atol=1e-5)
    tensor, address = mirrored.from_dlpack(array), array.span[0]
    del array
    gc.collect()
    assert tensor.__cuda_array_interface__["data"][0] == address
    np.testing.assert_array_equal(tensor, x)
    assert fake.contexts == {1}


def test_a_view_that_is_not_aligned_is_copied_in_smaller_units():
    from mirrored.backends.cuda.handwritten import batch

    launches = [next(batch([(source, 256, 64)], range(1), 0)) for source in (512, 516, 513)]
    assert [np.frombuffer(launch.args, np.int64)[6] for launch in launches] == [16, 4, 1]


def test_what_cannot_be_shared(machine, x):
    fake = machine(2, computes=True)
    with pytest.raises(BufferError, match="contiguous"):
        mirrored.from_dlpack(Foreign(fake, x, card=0, strides=(4, 32)))
    with pytest.raises(TypeError, match="list"):
        mirrored.from_dlpack([1.0])
    model = dense_on(mirrored.MirroredStrategy())
    assert not hasattr(model(x), "__cuda_array_interface__")  # its rows are on two cards
    np.testing.assert_allclose(np.from_dlpack(model(x)), expected_of(model, x), atol=1e-5)
    y = dense_on(mirrored.device(0))(x)
    with pytest.raises(BufferError, match="without a copy"):
        y.__dlpack__(dl_device=(1, 0), copy=False)
    np.testing.assert_array_equal(np.from_dlpack(y, device="cpu"), y)


def test_cupy_makes_the_capsule_with_the_consumers_options(machine, monkeypatch, x):
    fake = machine(1, computes=True)
    y = dense_on(mirrored.device(0))(x)

    def view(memory, shape, dtype):
        use(fake, driver.Stream(memory.context), memory.address, memory.nbytes, writes=False)
        return SimpleNamespace(__dlpack__=lambda **options: (memory.address, shape, dtype, options))

    monkeypatch.setattr("mirrored.backends.cuda.device_api.view", view)
    capsule = y.__dlpack__(stream=7, max_version=(1, 0))
    assert capsule == (y.__cuda_array_interface__["data"][0], (8, 3), "float32", {"stream": 7, "max_version": (1, 0)})


def test_a_variable_cannot_be_changed_through_dlpack(x):
    variable = mirrored.Variable(x)
    shared = np.from_dlpack(variable.value)
    assert not np.shares_memory(shared, variable.storage.get())
    np.testing.assert_array_equal(mirrored.from_dlpack(shared), x)


@pytest.mark.gpu
def test_with_cupy_on_a_stream_of_its_own(x):
    cupy, model = pytest.importorskip("cupy"), dense_on(gpu := mirrored.list_devices("gpu")[0])
    with gpu, cupy.cuda.Stream(non_blocking=True):
        array = cupy.asarray(x) * 2
        assert mirrored.from_dlpack(array).__cuda_array_interface__["data"][0] == array.data.ptr
        y = call_without_the_host(model, array[1:])
        array[...] = 0
        by_dlpack, by_interface = cupy.from_dlpack(y), cupy.asarray(y)
        assert by_dlpack.data.ptr == by_interface.data.ptr
        del y, by_interface
        model(array[1:])
        np.testing.assert_allclose(by_dlpack.get(), expected_of(model, 2 * x[1:]), atol=1e-5)
        np.testing.assert_allclose(model(cupy.asarray(x)[::2]), expected_of(model, x[::2]), atol=1e-5)


@pytest.mark.gpu
def test_with_pytorch(x):
    torch, model = pytest.importorskip("torch"), dense_on(gpu := mirrored.list_devices("gpu")[0])
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    array = torch.as_tensor(x, device=f"cuda:{gpu.index}")
    assert mirrored.from_dlpack(array).__cuda_array_interface__["data"][0] == array.data_ptr()
    y = call_without_the_host(model, array)
    shared = torch.from_dlpack(y)
    assert shared.data_ptr() == y.__cuda_array_interface__["data"][0]
    assert shared.data_ptr() == torch.as_tensor(y, device=array.device).data_ptr()
    np.testing.assert_allclose(shared.cpu(), expected_of(model, x), atol=1e-5)


def exchange_with_jax():
    import jax

    x, gpu = np.random.default_rng(0).normal(size=(8, 4)).astype("float32"), mirrored.list_devices("gpu")[0]
    mirrored.config.set_tf32(False)
    model, array = dense_on(gpu), 2 * jax.device_put(x, jax.devices()[gpu.index])
    assert mirrored.from_dlpack(array).__cuda_array_interface__["data"][0] == array.unsafe_buffer_pointer()
    y = call_without_the_host(model, array)
    shared = jax.dlpack.from_dlpack(y)
    assert shared.unsafe_buffer_pointer() == y.__cuda_array_interface__["data"][0]
    np.testing.assert_allclose(shared, expected_of(model, 2 * x), atol=1e-5)


@pytest.mark.gpu
def test_with_jax():
    """In a process of its own, since this one keeps JAX on the CPU."""
    if not any(plugin.name.startswith("xla_cuda") for plugin in entry_points(group="jax_plugins")):
        pytest.skip("there is no JAX with CUDA")
    code = "from tests.training.test_interchange import exchange_with_jax; exchange_with_jax()"
    settings = {"JAX_PLATFORMS": "cuda", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[2], env=os.environ | settings, check=True)
