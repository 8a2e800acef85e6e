import subprocess
import sys
import warnings

import pytest

import mirrored
from mirrored.devices import cards, state


def test_cards_are_found_by_any_of_their_names(machine):
    machine(2, memory_total=12 << 30)
    first, second, cpu = mirrored.list_devices()
    assert (second.name, second.kind, second.memory_total, cpu.name) == ("gpu:1", "gpu", 12 << 30, "cpu")
    assert mirrored.MirroredStrategy().devices == (first, second)
    names = [1, "gpu:1", "/GPU:1", "/device:GPU:1", second.uuid, "GPU-a1a1", second]
    assert mirrored.MirroredStrategy(names).devices == (second,) * len(names)
    assert mirrored.MirroredStrategy(names).num_replicas_in_sync == len(names)
    with pytest.raises(ValueError, match=r"no device 2.*gpu:0, gpu:1, cpu"):
        mirrored.MirroredStrategy([0, 2])
    with pytest.raises(ValueError, match="all GPUs or all 'cpu'"):
        mirrored.MirroredStrategy([0, "cpu"])


@pytest.mark.parametrize("has_driver", [False, True])
def test_with_no_card_the_cpu_is_used_quietly(machine, has_driver):
    machine(0)
    if not has_driver:
        state.current.parts[cards.libcuda] = None
    with warnings.catch_warnings(action="error"):
        assert mirrored.list_devices("gpu") == []
        assert [device.name for device in mirrored.MirroredStrategy().devices] == ["cpu"]


@pytest.mark.parametrize(
    ("traits", "extra"),
    [({}, "cuda13"), ({"version": 12040}, "cuda12"), ({"capability": (7, 0)}, "cuda12")],
)
def test_a_card_without_the_libraries_gets_one_warning(machine, traits, extra):
    machine(2, **traits)
    state.current.parts[cards.has_libraries] = False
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
        "import sys, mirrored; from mirrored.devices import state;"
        "heavy = {'cloudpickle', 'cuda.bindings', 'cudnn', 'cupy', 'h5py', 'nvmath', 'pynvml'};"
        "print(len(state.current.parts), heavy & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "0 set()"
