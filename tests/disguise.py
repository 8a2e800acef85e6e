"""The first card, posing as several cards or as one of another generation. It may be a real card or a fake one.

Each of the several has a CUDA context of its own. Unlike replicas and slices, those do not share modules, events or
library handles, so the driver refuses any that is used in the wrong place. Contexts take turns on the card, so no time
means anything, and CuPy and other processes know nothing of them.
"""

import ctypes
import sys
from dataclasses import replace

import pytest

from mirrored.devices import cards, nvml, state


def _answer(pointer, value):
    pointer.contents.value = value
    return 0


class Disguise:
    """`count` cards, which have peer access if they are `linked`, and claim a compute `capability` if one is given."""

    def __init__(self, count=1, linked=False, capability=None):
        from mirrored.backends.cuda import device_api, libraries

        self.count, self.linked, self.capability = count, linked, capability
        self.card, self.started = cards.usable_gpus()[0], set()
        kept = (cards.has_libraries, nvml.bindings, libraries.cublas, libraries.cudnn, device_api.cupy_module)
        parts = {part: value for part, value in state.current.parts.items() if part in kept}
        self.state = state.ProcessState(parts | {cards.libcuda: _Libcuda(self, cards.libcuda())})

    def wear(self, monkeypatch):
        """For one test. Contexts are never destroyed, so tests should share a disguise."""
        from mirrored.backends.cuda import device_api, driver, nvrtc

        monkeypatch.setattr(state, "current", self.state)
        monkeypatch.setattr(driver, "Context", self._context_type(driver))
        monkeypatch.setattr(nvrtc, "_target", self._targets(nvrtc))
        if self.count > 1:
            self.state.parts[device_api.cupy_module] = None
            monkeypatch.setitem(sys.modules, "cupy", None)  # so that the tests which need it are skipped

    def _targets(self, nvrtc):
        """An older card's PTX, which takes that card's branches of the source, and which the driver finishes."""
        own = nvrtc._target

        def target(capability):
            is_possible = nvrtc.oldest_capability() <= capability < self.card.capability
            return "compute_{}{}".format(*capability) if is_possible else own(self.card.capability)

        return target

    def _context_type(self, driver):
        disguise = self

        class SeparateContext(driver.Context):
            def __init__(self, device):
                super().__init__(replace(device, index=disguise.card.index))
                self.device = device
                disguise.started.add(device.index)
                if device.index:
                    self._handle = _new_context(driver, device, self._cu_device)

            def reach(self, peer):
                """The driver refuses peer access within one card, though the copies work."""

            def sm_partitions(self, count):
                if self.device.index or disguise.capability:
                    pytest.skip("a disguised card cannot be split")
                return super().sm_partitions(count)

        return SeparateContext


def _new_context(driver, device, cu_device):
    from cuda.bindings import driver as real

    api, parameters = driver.bindings(), [None] * (real.CUDA_VERSION >= 13000)
    handle = driver._checked(api.cuCtxCreate(*parameters, 0, cu_device), device)
    api.cuCtxPopCurrent()  # it is made current
    return handle


class _Libcuda:
    """What discovery calls. A card's handle is its number."""

    def __init__(self, disguise, real):
        self.disguise, self.real = disguise, real
        self.own = cards._ask(real.cuDeviceGet, disguise.card.index)
        self.cuInit, self.cuDriverGetVersion = real.cuInit, real.cuDriverGetVersion
        self.cuDeviceGet = _answer

    def cuDeviceGetCount(self, out):
        return _answer(out, self.disguise.count)

    def cuDeviceCanAccessPeer(self, out, card, peer):
        return _answer(out, int(self.disguise.linked))

    def cuDevicePrimaryCtxGetState(self, card, flags, is_active):
        return _answer(is_active, int(card in self.disguise.started))

    def cuDeviceGetAttribute(self, out, attribute, card):
        if attribute not in cards._CAPABILITY_ATTRIBUTES:
            return self.real.cuDeviceGetAttribute(out, attribute, self.own)
        capability = self.disguise.capability or self.disguise.card.capability
        return _answer(out, capability[cards._CAPABILITY_ATTRIBUTES.index(attribute)])

    def cuDeviceTotalMem_v2(self, out, card):
        return self.real.cuDeviceTotalMem_v2(out, self.own)

    def cuDeviceGetName(self, name, size, card):
        return self.real.cuDeviceGetName(name, size, self.own)

    def cuDeviceGetUuid_v2(self, out, card):
        status = self.real.cuDeviceGetUuid_v2(out, self.own)
        ctypes.memmove(out, bytes([out.raw[0] ^ card]), 1)
        return status
