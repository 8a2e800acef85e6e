"""Topology, peer paths that fail, and copies between devices."""

from types import SimpleNamespace

import numpy as np
import pytest

import mirrored
from mirrored import MirroredStrategy
from tests.devices.workloads import fitted
from tests.machines import build, join_cpus_as
from tests.test_promises import assert_mirrored


def test_topology_names_each_kind_of_link_for_any_order_and_makes_no_context(machine, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "6,5,4,3,2,1,0")
    record = machine(7)
    record.levels, record.nvlinks = {(0, 1): 0, (0, 3): 20, (0, 5): 50}, {(0, 2)}
    record.islands = [range(6)]
    found = mirrored.topology([6, 5, 4, 3, 2, 1, 0, "cpu"])
    kinds = "same device, same board, NVLink, PCIe switch, host bridge, across sockets, no access, no access"
    assert ", ".join(found.links[0]) == ", ".join(row[0] for row in found.links) == kinds
    assert str(mirrored.topology([4, 6])).splitlines()[1].split() == ["gpu:4", "-", "NVLink"]
    monkeypatch.setattr("mirrored.devices.nvml.bindings", lambda: None)
    assert mirrored.topology([6, 4]).links[0][1] == "PCIe"
    assert not record.contexts


def test_a_corrupting_link_gets_one_warning_and_goes_through_the_host(machine, monkeypatch):
    record = machine(2)
    record.corrupting.add((0, 1))
    with pytest.warns(UserWarning, match="gpu:0 and gpu:1 .other bytes") as warned, MirroredStrategy():
        fitted(), fitted()
    assert len(warned) == 1
    assert set(record.captured_copies) == {(0, None), (None, 1), (1, None), (None, 0)}
    strategy = MirroredStrategy(join_cpus_as(mirrored.topology(), monkeypatch))
    np.testing.assert_array_equal(strategy.all_reduce([[1, 2], [3, 4]]), [[4, 6]] * 2)


def test_islands_exchange_through_the_host_only_between_them(machine, monkeypatch):
    record = machine(4)
    record.islands = [(0, 1), (2, 3)]
    with MirroredStrategy():
        fitted()
    assert {pair for pair in record.captured_copies if None not in pair} == {(0, 1), (1, 0), (2, 3), (3, 2)}
    strategy = MirroredStrategy(join_cpus_as(mirrored.topology(), monkeypatch))
    assert strategy.all_reduce([1, 2, 3, 4]) == [10] * 4


def test_a_copy_that_never_ends_raises_and_names_the_way_out(machine, monkeypatch):
    record = machine(3)
    record.hanging.add((2, 1))
    monkeypatch.setattr("mirrored.backends.cuda.probe._PATIENCE_SECONDS", 0.01)
    with MirroredStrategy(all_reduce="host"):
        fitted()
    assert not record.peers
    with MirroredStrategy(), pytest.raises(TimeoutError, match=r"gpu:2 to gpu:1.*all_reduce='host'"):
        fitted()


def test_ten_cards_train_despite_the_peer_limit(machine, monkeypatch):
    build(machine, "the peer limit")
    with pytest.warns(UserWarning, match="gpu:0 and gpu:9 .*TOO_MANY_PEERS") as warned, MirroredStrategy():
        fitted()
    assert len(warned) == 1
    assert mirrored.topology().links[9].count("no access") == 9
    with MirroredStrategy(join_cpus_as(mirrored.topology(), monkeypatch)):
        assert_mirrored(fitted(), 10)


def on_card(index, like):
    """As much of a CuPy array as `copy` looks at."""
    from mirrored.backends.cuda import driver

    memory = driver.DeviceMemory(driver.context_of(mirrored.device(index)), like.nbytes)
    traits = {name: getattr(like, name) for name in ("shape", "dtype", "nbytes")}
    traits |= {"__cuda_array_interface__": {"data": (memory.address, False)}, "memory": memory}
    return SimpleNamespace(device=SimpleNamespace(id=index), flags=SimpleNamespace(c_contiguous=True), **traits)


def test_copy_delivers_over_good_and_bad_links(machine, rng, monkeypatch):
    machine(3).corrupting.add((1, 2))
    monkeypatch.setattr("mirrored.backends.cuda.transfers.PINNED_CHUNK_BYTES", 1000)
    sent, received = rng.normal(size=(30, 20)).T, np.zeros((30, 20)).T
    chain = [sent, *(on_card(index, sent) for index in (0, 0, 1, 2)), received]
    with pytest.warns(UserWarning, match="gpu:2 and gpu:1"):
        list(map(mirrored.copy, chain[1:], chain))
    np.testing.assert_array_equal(received, sent)


def test_copy_on_the_host_and_its_refusals():
    target = np.zeros(3)
    mirrored.copy(target, np.arange(3.0))
    assert list(target) == [0, 1, 2]
    with pytest.raises(ValueError, match=r"float64\[3\] and `source` is float32\[3\]"):
        mirrored.copy(target, np.ones(3, "float32"))
    with pytest.raises(TypeError, match="`destination` must be a NumPy or CuPy array"):
        mirrored.copy([0, 0, 0], target)


@pytest.mark.gpu
def test_copy_and_the_exchange_take_cupy_arrays(rng):
    cupy = pytest.importorskip("cupy")
    gpus = (mirrored.list_devices("gpu") * 2)[:2]
    sent, received = rng.normal(size=(2100, 1000)), np.zeros((2100, 1000))
    first, second = (gpu.put(received) for gpu in gpus)
    for destination, source in ((first, sent), (second, first), (received, second)):
        mirrored.copy(destination, source)
    np.testing.assert_array_equal(received, sent)
    strategy = MirroredStrategy(gpus)
    for results, wanted in ((strategy.all_reduce([first, second]), 2 * sent), (strategy.broadcast(second.T), sent.T)):
        for result, gpu in zip(results, gpus, strict=True):
            assert isinstance(result, cupy.ndarray)
            assert result.device.id == gpu.index
            np.testing.assert_array_equal(result.get(), wanted)
