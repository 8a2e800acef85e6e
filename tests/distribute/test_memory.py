"""Memory is taken as needed, capped and given back: on the CPU, on fake cards and on real ones."""

import gc
import pickle
import re

import numpy as np
import pytest

import mirrored
from mirrored import MirroredStrategy, set_memory_limit
from mirrored.devices import memory
from mirrored.devices.memory import budget_of
from tests.devices.workloads import small_data, small_model

MB = 1 << 20


@pytest.fixture(params=["cpu", "fake", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "fake":
        request.getfixturevalue("machine")(1)
    gc.collect()
    yield mirrored.device("cpu" if request.param == "cpu" else "gpu")
    memory.lift_limits()


def test_a_deleted_model_gives_its_memory_back(device):
    start = budget_of(device).used
    for _ in range(2):
        with MirroredStrategy([device] * 2):
            model = small_model(1 << 14)
            model.fit(*small_data(), 8, epochs=2, verbose=0)
        assert budget_of(device).used > start + 2 * sum(weight.nbytes for weight in model.get_weights())
        del model
        gc.collect()
        assert budget_of(device).used == start


def test_deleted_models_do_not_pile_up_between_collections(device):
    held = []
    gc.disable()
    try:
        for _ in range(3):
            with device:
                small_model(1 << 18).fit(*small_data(8), verbose=0)  # weights that are worth a collection
            held.append(budget_of(device).used)
    finally:
        gc.enable()
    assert held[0] == held[1] == held[2]


def test_running_out_names_a_batch_size_that_then_trains(device):
    start, room = budget_of(device).used, (8 if device.kind == "cpu" else 160) * MB
    set_memory_limit(start + room, [device])
    x, y = small_data(room // 2048 + 5)
    with MirroredStrategy([device] * 2):
        model = small_model(1024)
        with pytest.raises(MemoryError, match=f"{device.name} is out of memory") as caught:
            model.fit(x, y, len(x), verbose=0)
        needed, free, limit, size = (int(n.replace(",", "")) for n in re.findall(r" (\d[\d,]*)", str(caught.value))[1:])
        assert needed > free == room == limit - start
        assert budget_of(device).used == start
        assert pickle.loads(pickle.dumps(caught.value)).batch_size == size >= len(x) // 32
        assert np.isfinite(model.fit(x, y, size, validation_split=0.1, verbose=0).history["loss"]).all()


def test_a_full_card_is_reported_like_a_limit(machine):
    record = machine(2, memory_total=64 * MB)
    x, y = small_data(1 << 15)
    with mirrored.device(1):
        model = small_model(1024)
        with pytest.raises(MemoryError, match=rf"gpu:1 .* and {64 * MB:,} are free\. A batch size") as caught:
            model.fit(x, y, len(x), verbose=0)
        assert not record.bytes_on(1)
        model.fit(x, y, caught.value.batch_size, verbose=0)


def test_weights_that_cannot_fit_are_not_blamed_on_the_batch(device):
    set_memory_limit(budget_of(device).used + 1000, [device])
    with device, pytest.raises(MemoryError, match="No smaller batch would fit"):
        small_model(1024).fit(*small_data(), 4, verbose=0)


def test_data_larger_than_the_limit_are_streamed(device):
    set_memory_limit(budget_of(device).used + 64 * MB, [device])
    x = np.zeros((1 << 10, 1 << 7, 1 << 7, 1), "float32")
    with device:
        model = mirrored.Sequential([mirrored.layers.GlobalAveragePooling2D(), mirrored.layers.Dense(1)])
        model.compile("sgd", "mse")
        assert len(model.fit(x, np.ones(len(x)), 64, epochs=2, verbose=0).history["loss"]) == 2


def test_a_limit_is_bytes_or_a_fraction_of_the_card(machine):
    machine(2)
    first, second = mirrored.list_devices("gpu")
    set_memory_limit(0.25)
    set_memory_limit(3e6, [first.split(2)[1]])
    assert (budget_of(first).room(), budget_of(second).room()) == (3_000_000, second.memory_total // 4)
    set_memory_limit(None)
    assert budget_of(first).room() == first.memory_total
    for bad in (0, -1, 1.5, True, "1GB", float("nan"), float("inf")):
        with pytest.raises(ValueError, match="number of bytes"):
            set_memory_limit(bad)
