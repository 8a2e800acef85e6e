"""The fake driver proves that the CUDA back end's calls have no race. Here it is seen to catch planted ones."""

import numpy as np
import pytest

import mirrored
from mirrored import MirroredStrategy, layers
from mirrored.backends import backend_for
from tests.fake_driver.ordering import Access, Order
from tests.test_promises import assert_close


def trained(strategy, **options):
    """With weights large enough to shard, a lookup, batch statistics, a short last batch and a second epoch."""
    mirrored.utils.set_random_seed(0)
    rng = np.random.default_rng(0)
    x, y = rng.integers(0, 20, (21, 6)), rng.normal(size=(21, 3))
    with strategy:
        stack = [layers.Embedding(20, 8), layers.Conv1D(8, 3), layers.BatchNormalization(), layers.Flatten()]
        model = mirrored.Sequential([mirrored.Input((6,), dtype="int32"), *stack, layers.Dense(600), layers.Dense(3)])
        model.compile("sgd", "mse")
        model.fit(x, y, 8, 2, verbose=0, **options)
        return [model.predict(x, 8, verbose=0), *model.get_weights()]


def refuse_graphs(record):
    record.driver.cuGraphInstantiate = lambda *_: record.driver.real.CUresult.CUDA_ERROR_NOT_SUPPORTED


@pytest.mark.filterwarnings("ignore:The driver would not capture")
@pytest.mark.parametrize(("all_reduce", "has_graphs"), [("ring", True), ("host", True), ("auto", False)])
def test_cards_that_compute_give_the_cpus_answer_with_no_race(machine, all_reduce, has_graphs):
    record = machine(3, computes=True)
    if not has_graphs:
        refuse_graphs(record)
    assert_close(trained(MirroredStrategy(all_reduce=all_reduce)), trained(mirrored.device("cpu")))
    assert not record.races


def no_waits_between_streams(monkeypatch):
    from mirrored.backends.cuda.executable import Executable, WaitEvent

    issue = Executable._issue
    monkeypatch.setattr(Executable, "_issue", lambda s, c, *rest: isinstance(c, WaitEvent) or issue(s, c, *rest))


def skipping_waits(monkeypatch, is_skipped):
    """Those of `Executable._start` for which `is_skipped(whether the first replica is the one that waits)`."""
    from mirrored.backends.cuda.executable import Executable

    start = Executable._start

    def faulty(self, *arguments):
        with monkeypatch.context() as patch:
            for replica, queue in enumerate(self._queues):
                if is_skipped(replica == 0):
                    patch.setattr(queue, "wait", lambda event: None)
            start(self, *arguments)

    monkeypatch.setattr(Executable, "_start", faulty)


def replicas_do_not_wait_for_the_step(monkeypatch):
    skipping_waits(monkeypatch, lambda is_first: not is_first)


def the_step_does_not_wait_for_the_replicas(monkeypatch):
    skipping_waits(monkeypatch, lambda is_first: is_first)


def nothing_waits_for_uploads(monkeypatch):
    from mirrored.backends.cuda.backend import CudaBackend

    monkeypatch.setattr(CudaBackend, "_finish_upload", CudaBackend._sent)


def pinned_memory_is_refilled_early(monkeypatch):
    from mirrored.backends.cuda import backend, driver, staging

    monkeypatch.setattr(backend, "PINNED_CHUNK_BYTES", 1024)
    monkeypatch.setattr(staging, "_RING_BYTES", 3072)
    monkeypatch.setattr(driver.Event, "synchronize", lambda event: None)


@pytest.mark.parametrize(
    ("plant", "race"),
    [
        (no_waits_between_streams, "a copy from 1 to 0 does not wait for"),
        (replicas_do_not_wait_for_the_step, "gather_batch does not wait for a graph"),
        (the_step_does_not_wait_for_the_replicas, "a graph does not wait for gather_batch"),
        (nothing_waits_for_uploads, "gather_batch does not wait for a copy from None"),
        (pinned_memory_is_refilled_early, "the host does not wait for a copy from None"),
    ],
)
def test_a_planted_fault_is_caught(machine, monkeypatch, plant, race):
    record = machine(2)
    plant(monkeypatch)
    trained(MirroredStrategy())
    assert any(found.startswith(race) for found in record.races), set(record.races)
    record.is_faulty = True


@pytest.mark.parametrize("seed", range(20))
def test_the_clocks_agree_with_a_search_of_all_paths(seed):
    rng, races = np.random.default_rng(seed), []
    order, before, done = Order(races), {stream: set() for stream in range(3)}, []
    for number in range(12):
        stream = int(rng.integers(3))
        for other in np.flatnonzero(rng.random(3) < 0.6).tolist():
            order.record("event", other)
            order.wait(stream, "event")
            before[stream] |= before[other]
        start = int(rng.integers(8))
        new = Access(0, start, start + int(rng.integers(1, 4)), rng.random() < 0.4)
        order.run(stream, "work", [new])
        unordered = [old for n, old in enumerate(done) if n not in before[stream]]
        clash = any(old.start < new.stop and new.start < old.stop and (old.writes or new.writes) for old in unordered)
        assert bool(races) == clash
        if clash:
            break
        done.append(new)
        before[stream].add(number)


def test_memory_that_is_collected_during_a_call_is_freed_after_it(machine):
    record = machine(1)
    block = backend_for((mirrored.device(0),)).allocate(0, 1 << 20)
    held = record.bytes_on(0)
    with record.driver.lock:
        del block
        assert record.bytes_on(0) == held
    assert record.bytes_on(0) < held
