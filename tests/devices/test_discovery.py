import subprocess
import sys
import warnings

import pytest

import mirrored
from mirrored.devices import discovery


class Driver:
    """libcuda, with two cards."""

    def __init__(self, version=13000, capability=(8, 6), status=0):
        self.cuInit = lambda flags: status
        self.cuDriverGetVersion = self.answering(lambda: version)
        self.cuDeviceGetCount = self.answering(lambda: 2)
        self.cuDeviceGet = self.answering(lambda index: index)
        self.cuDeviceGetAttribute = self.answering(lambda attribute, card: capability[attribute - 75])
        self.cuDeviceTotalMem_v2 = self.answering(lambda card: 12 << 30)
        self.cuDeviceGetName = lambda name, size, card: setattr(name, "value", b"Test Card")
        self.cuDeviceGetUuid_v2 = lambda uuid, card: setattr(uuid, "raw", bytes([0xA0 + card]) * 16)

    @staticmethod
    def answering(function):
        return lambda pointer, *arguments: setattr(pointer.contents, "value", function(*arguments))


@pytest.fixture
def machine(monkeypatch):
    def set_up(driver, installed=True):
        monkeypatch.setattr(discovery, "_load_driver", lambda: driver)
        monkeypatch.setattr(discovery, "_is_installed", lambda module: installed)
        discovery._usable_gpus.cache_clear()

    yield set_up
    discovery._usable_gpus.cache_clear()


def test_cards_are_found_by_any_of_their_names(machine):
    machine(Driver())
    first, second, cpu = mirrored.list_devices()
    assert (second.name, second.kind, second.memory_total, cpu.name) == ("gpu:1", "gpu", 12 << 30, "cpu")
    assert mirrored.MirroredStrategy().devices == (first, second)
    names = [1, "gpu:1", "/GPU:1", "/device:GPU:1", second.uuid, "GPU-a1a1", second]
    assert mirrored.MirroredStrategy(names).devices == (second,) * len(names)
    with pytest.raises(ValueError, match=r"no device 2.*gpu:0, gpu:1, cpu"):
        mirrored.MirroredStrategy([0, 2])
    with pytest.raises(ValueError, match="all GPUs or all 'cpu'"):
        mirrored.MirroredStrategy([0, "cpu"])


@pytest.mark.parametrize("driver", [None, Driver(status=100)])
def test_with_no_card_the_cpu_is_used_quietly(machine, driver):
    machine(driver)
    with warnings.catch_warnings(action="error"):
        assert mirrored.list_devices("gpu") == []
        assert [device.name for device in mirrored.MirroredStrategy().devices] == ["cpu"]


@pytest.mark.parametrize(
    ("driver", "extra"),
    [(Driver(), "cuda13"), (Driver(version=12040), "cuda12"), (Driver(capability=(7, 0)), "cuda12")],
)
def test_a_card_without_the_libraries_gets_one_warning(machine, driver, extra):
    machine(driver, installed=False)
    with pytest.warns(UserWarning, match=rf"Test Card.*pip install '\.\[{extra}\]'") as caught:
        strategies = [mirrored.MirroredStrategy() for _ in range(2)]
    assert len(caught) == 1
    assert strategies[1].devices == (mirrored.device("cpu"),)


@pytest.mark.parametrize("devices", [[], "cpu", 2, [1.5], [None]])
def test_bad_device_lists_are_refused(devices):
    with pytest.raises((TypeError, ValueError), match="device"):
        mirrored.MirroredStrategy(devices)


def test_importing_starts_no_cuda():
    code = (
        "import sys, mirrored; from mirrored.devices.discovery import _usable_gpus;"
        "print(_usable_gpus.cache_info().misses, {'cuda', 'cudnn', 'nvmath', 'h5py'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "0 set()"
