"""Fake cards under the real CUDA back end.

Memory is real and plain copies happen. Kernels and graphs do not run, but are recorded, and any call that mixes
up the cards fails. NVIDIA's bindings, which work that far without a driver, still check the arguments' types.
"""

from mirrored.devices import cards, nvml, state
from tests.fake_driver.discovery import Libcuda, Nvml
from tests.fake_driver.driver import SIGNAL_MS, Bindings, Driver
from tests.fake_driver.machine import ContextId, Machine, uuid_of

__all__ = ["SIGNAL_MS", "ContextId", "install", "uuid_of"]


def install(count=2, patch=setattr, **traits):
    """Put a machine of `count` cards in place: for good, or with pytest's `monkeypatch.setattr` for one test."""
    from cuda.bindings import driver as real

    from mirrored.backends.cuda import device_api, driver, libraries, nvrtc

    machine = Machine(count, **traits)
    machine.driver = Driver(real, machine)
    fakes = {
        cards.libcuda: Libcuda(machine),
        cards.has_libraries: True,
        nvml.bindings: Nvml(machine),
        libraries.cublas: machine.driver.library(),
        libraries.cudnn: machine.driver.library(),
        device_api.cupy_module: None,
    }
    patch(state, "current", state.ProcessState(fakes))
    patch(driver, "api", Bindings(real, machine.driver))
    patch(nvrtc, "compile_all", lambda sources, capability: dict.fromkeys(sources, b"binary"))
    return machine
