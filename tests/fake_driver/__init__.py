"""Fake cards under the real CUDA back end.

Memory is real and plain copies happen. Kernels and graphs are recorded, and run in NumPy only if the machine
`computes`. Any call that mixes up the cards fails, and work that races is noted in the machine's `races`. NVIDIA's
bindings, which work that far without a driver, still check the arguments' types.
"""

import functools
import inspect

from mirrored.devices import cards, nvml, state
from tests.fake_driver.discovery import Libcuda, Nvml
from tests.fake_driver.driver import SIGNAL_MS, Bindings, Driver
from tests.fake_driver.libraries import Library
from tests.fake_driver.locking import between_calls
from tests.fake_driver.machine import ContextId, Machine, uuid_of

__all__ = ["SIGNAL_MS", "ContextId", "install", "uuid_of"]


def install(count=2, patch=setattr, **traits):
    """Put a machine of `count` cards in place: for good, or with pytest's `monkeypatch.setattr` for one test."""
    from cuda.bindings import driver as real

    from mirrored.backends.cuda import device_api, driver, executable, libraries, nvrtc, planning, staging

    machine = Machine(count, **traits)
    machine.driver = Driver(real, machine)
    machine.cublas, machine.cudnn = Library(machine.driver, "cuBLAS", 130601), Library(machine.driver, "cuDNN", 91900)
    fakes = {
        cards.libcuda: Libcuda(machine),
        cards.has_libraries: True,
        nvml.bindings: Nvml(machine),
        libraries.cublas: machine.cublas,
        libraries.cudnn: machine.cudnn,
        libraries.cufft: None,
        device_api.cupy_module: None,
    }
    patch(state, "current", state.ProcessState(fakes))
    patch(driver, "api", Bindings(real, machine.driver))
    patch(driver, "_release", between_calls(inspect.unwrap(driver._release)))
    patch(nvrtc, "compile_all", lambda sources, capability: dict.fromkeys(sources, b"binary"))
    if machine.watches:
        patch(executable, "plan_calls", machine.driver.kernels.watching(planning.plan_calls))
    patch(staging.StagingRing, "take", _noting_writes(inspect.unwrap(staging.StagingRing.take), machine.driver))
    return machine


def _noting_writes(take, driver):
    """Whoever takes a chunk of the ring may write to it at once, with no call to the driver."""

    @functools.wraps(take)
    def noting(ring, nbytes):
        chunk = take(ring, nbytes)
        driver.host_writes(chunk.address, nbytes)
        return chunk

    return noting
