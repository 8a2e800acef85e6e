"""Which cards a process sees and touches, on fake cards."""

import multiprocessing
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import mirrored
from mirrored import MirroredStrategy
from mirrored.devices import cards
from tests.devices.workloads import fitted, small_data
from tests.fake_driver import ContextId, uuid_of


def visible():
    return [device.name for device in mirrored.list_devices("gpu")]


def test_a_choice_by_call_or_environment_keeps_the_numbers(machine, monkeypatch):
    record = machine(4)
    monkeypatch.setenv("MIRRORED_DEVICES", f"3, {uuid_of(1)[:9]}")
    assert visible() == ["gpu:3", "gpu:1"]
    assert mirrored.device("gpu").name == "gpu:3"
    hidden = mirrored.device(3)
    mirrored.set_visible_devices([2])
    assert visible() == ["gpu:2"]
    for name in (3, hidden):
        with pytest.raises(ValueError, match=r"no device .* are: gpu:2, cpu\."):
            mirrored.device(name)
    mirrored.set_visible_devices([])
    assert MirroredStrategy().devices == (mirrored.device("cpu"),)
    mirrored.set_visible_devices(None)
    monkeypatch.setenv("MIRRORED_DEVICES", "1,7")
    with pytest.raises(ValueError, match=r"MIRRORED_DEVICES.*'7'.*gpu:0, gpu:1, gpu:2, gpu:3, cpu"):
        visible()
    assert not record.contexts


@pytest.mark.parametrize("allowed", ["2,3", f"{uuid_of(2)},{uuid_of(3)}"])
def test_a_choice_stays_inside_what_the_scheduler_allows(machine, monkeypatch, allowed):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", allowed)
    record = machine(4)
    with pytest.raises(ValueError, match="no device"):
        mirrored.set_visible_devices([uuid_of(0)])
    mirrored.set_visible_devices([1])
    fitted()
    assert record.contexts == {3}


def test_a_mig_instance_goes_by_its_name(machine, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", uuid_of(1, "MIG"))
    machine(2, model="NVIDIA A100 MIG 1g.5gb")
    assert mirrored.list_devices("gpu") == [mirrored.device(uuid_of(1, "MIG"))]
    assert mirrored.device(0).uuid == uuid_of(1, "MIG")


def test_nothing_lands_on_a_card_that_is_not_in_use(machine, tmp_path):
    record = machine(4)

    def work():
        with MirroredStrategy([1, 2]):
            model = fitted(epochs=2, validation_split=0.25)
            model.evaluate(*small_data(), verbose=1)
            model.save(tmp_path / "model.h5")
            mirrored.load_model(tmp_path / "model.h5").predict(small_data()[0], verbose=0)
        return model

    with ThreadPoolExecutor(1) as thread:
        model = thread.submit(work).result()
    assert [gpu.memory_free < gpu.memory_total for gpu in mirrored.list_devices("gpu")] == [False, True, True, False]
    del model
    mirrored.synchronize()
    mirrored.release_memory()
    assert record.contexts == set(record.synchronized) == {1, 2}
    assert set(record.launches) == {ContextId(1), ContextId(2)}
    assert record.peers == {(1, 2), (2, 1)}
    assert not record.buffers


def test_the_fake_driver_catches_a_launch_on_the_wrong_card(machine, monkeypatch):
    machine(2)
    from mirrored.backends.cuda import driver, executable

    monkeypatch.setattr(driver, "_check_context", lambda *_: None)
    monkeypatch.setattr(executable, "Stream", lambda context: driver.Stream(driver.context_of(mirrored.device(0))))
    with MirroredStrategy(), pytest.raises(AssertionError, match="was given"):
        fitted()


def test_two_threads_each_keep_to_their_own_device(machine):
    record = machine(3)

    def work(number):
        with mirrored.device(number):
            assert record.driver.current == ContextId(number)
            model = fitted(epochs=3)
        assert not record.driver.stack
        return {device.index for device in model._placement.devices}

    with ThreadPoolExecutor(2) as threads:
        assert list(threads.map(work, [1, 2])) == [{1}, {2}]
    assert sorted(record.graphs, key=min) == [{ContextId(1)}, {ContextId(2)}]
    assert record.contexts == {1, 2}


def test_a_model_runs_on_the_users_stream(machine):
    record = machine(2)
    from mirrored.backends.cuda import driver

    stream = driver.Stream(driver.context_of(mirrored.device(1)))
    with mirrored.device("gpu:1", stream) as device:
        fitted()
    assert device.stream is stream
    assert set(record.replays) == {int(stream.handle)}
    with pytest.raises(ValueError, match="belongs to gpu:1"), mirrored.device(0, stream):
        pass
    with pytest.raises(TypeError, match="CuPy or PyTorch stream"):
        mirrored.device(1, 1234)
    assert not record.driver.stack


def test_slices_share_one_card_and_one_graph(machine):
    record = machine(2)
    slices = mirrored.device(1).split(4)
    assert [mirrored.device(each.name) for each in slices] == slices
    with MirroredStrategy(slices):
        fitted(epochs=2)
    (spanned,) = record.graphs
    assert len(spanned) == 4
    assert all(context.card == 1 and context.slice for context in spanned)
    assert (record.contexts, record.peers) == ({1}, set())
    for device, count, complaint in [
        (slices[0], 2, "already"),
        (slices[0].whole, 16, "fewer"),
        (slices[0], 0, "whole"),
    ]:
        with pytest.raises(ValueError, match=complaint):
            device.split(count)


def test_old_cards_say_what_they_lack(machine):
    machine(1, capability=(6, 1))
    with pytest.raises(RuntimeError, match=r"Splitting.*7\.0"):
        mirrored.device(0).split(2)
    record = machine(1, capability=(5, 2))
    with pytest.raises(RuntimeError, match=r"gpu:0 is too old.*Test Card.*5\.2"):
        fitted()
    assert not record.contexts


def outcome_in_fork(function):
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()

    def child():
        try:
            function()
            theirs.send("done")
        except Exception as error:
            theirs.send(error)

    process = context.Process(target=child, daemon=True)
    process.start()
    assert ours.poll(30)
    process.join()
    return ours.recv()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_can_use_cuda_only_if_forked_before_it_started(machine):
    machine(1)
    assert outcome_in_fork(fitted) == "done"
    model = fitted()
    for use in (fitted, model.get_weights, lambda: model.fit(*small_data(), verbose=0)):
        assert "get_context('spawn')" in str(outcome_in_fork(use))


def test_a_fork_is_explained_if_another_library_started_cuda(machine, monkeypatch):
    machine(1)
    monkeypatch.setattr(cards.libcuda(), "cuInit", lambda flags: 3)
    monkeypatch.setattr(cards, "_IMPORTED_IN", os.getppid())
    with pytest.raises(RuntimeError, match="forked"):
        mirrored.list_devices()


def test_the_cpu_is_a_device_like_the_others(rng):
    cpu, array = mirrored.device("cpu"), rng.normal(size=5)
    copy = cpu.put(array)
    assert (copy == array).all()
    assert not np.shares_memory(copy, array)
    assert cpu.split(3) == [cpu] * 3
    with pytest.raises(ValueError, match="no streams"):
        mirrored.device("cpu", stream=object())


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_real_fork_gets_the_error():
    assert "get_context('spawn')" in str(outcome_in_fork(fitted().get_weights))
