"""Rows on their way through the ring of pinned memory, on fake cards, whose copies are real."""

import threading
import weakref

import numpy as np
import pytest

import mirrored
from mirrored.backends import backend_for, host_rows
from tests.devices.workloads import small_data, small_model


@pytest.fixture
def cards(machine, monkeypatch):
    """With a ring that three of the tests' chunks fill, and a thread for even the smallest copy."""
    machine(2)
    monkeypatch.setattr(host_rows, "_BYTES_A_WAKING", 16)
    monkeypatch.setattr("mirrored.backends.cuda.backend.PINNED_CHUNK_BYTES", 1024)
    monkeypatch.setattr("mirrored.backends.cuda.staging._RING_BYTES", 3072)
    return backend_for(tuple(mirrored.list_devices("gpu")))


@pytest.mark.parametrize("width", [3, 100, 700])
def test_uploads_that_overfill_the_ring_all_arrive(cards, rng, width):
    x, under_way = rng.normal(size=(40, width)), []
    for _ in range(5):
        rows, blocks = rng.permutation(40)[:25], [cards.allocate(replica, 4 * x.size) for replica in (0, 1)]
        under_way.append((rows, blocks, cards.upload(x, rows, "float32", blocks, 15)))
    for rows, blocks, finish in under_way[::-1]:
        finish()
        for replica, block in enumerate(blocks):
            np.testing.assert_array_equal(cards.read(replica, block, x.shape, "float32")[15:], x[rows].astype("f"))


def test_the_ring_grows_to_hold_what_is_expected_and_loses_no_upload_meanwhile(cards, rng, monkeypatch):
    from mirrored.backends.cuda.driver import Event

    x, early, late = rng.normal(size=1000), cards.allocate(0, 8000), cards.allocate(1, 8000)
    finishes = [cards.upload(x, range(1000), "float64", [early], 0)]
    cards.expect_uploads(8000)
    with monkeypatch.context() as patch:
        patch.setattr(Event, "synchronize", lambda event: pytest.fail("it waited for a copy"))
        finishes.append(cards.upload(-x, range(1000), "float64", [late], 0))
    for finish in finishes:
        finish()
    np.testing.assert_array_equal(cards.read(0, early, x.shape, "float64"), x)
    np.testing.assert_array_equal(cards.read(1, late, x.shape, "float64"), -x)


@pytest.mark.parametrize("how", ["streamed", "stored", "iterated"])
def test_fit_pins_more_memory_for_large_batches_up_to_a_limit(cards, rng, how):
    model = mirrored.Sequential([mirrored.Input((100,)), mirrored.layers.Dense(1)])
    model.compile("sgd", "mse")
    pinned = []
    for batch_size in 2, 8, 64:
        x, y = rng.normal(size=(4 * batch_size, 100)), np.ones(4 * batch_size)
        data = [zip(np.split(x, 4), np.split(y, 4), strict=True)] if how == "iterated" else [x, y, batch_size]
        with mirrored.MirroredStrategy():
            model.fit(*data, epochs=2 if how == "stored" else 1, verbose=0)
        pinned.append(model.weights[0].storage.backend._staging._memory.nbytes)
    assert 3072 == pinned[0] < 2 * 8 * 400 < pinned[1] < pinned[2] == 5 * 3072


def test_an_upload_returns_before_its_rows_are_copied_and_never_overtakes_another(cards, rng, monkeypatch):
    may_copy, copy = threading.Event(), host_rows._copy
    monkeypatch.setattr(host_rows, "_copy", lambda *arguments: may_copy.wait(10) and copy(*arguments))
    (stale, fresh), block = rng.normal(size=(2, 64)), cards.allocate(0, 512)
    cards.upload(stale, range(64), "float64", [block], 0)
    finish = cards.upload(fresh, range(64), "float64", [block], 0)
    may_copy.set()
    finish()
    np.testing.assert_array_equal(cards.read(0, block, (64,), "float64"), fresh)


def test_a_failed_copy_is_raised_to_its_owner_alone(cards, rng):
    x, block, other = rng.normal(size=64), cards.allocate(0, 512), cards.allocate(0, 512)
    finish = cards.upload(np.full(64, "text"), range(64), "float64", [other], 0)
    cards.write(0, block, x)
    with pytest.raises(ValueError, match="text"):
        finish()
    np.testing.assert_array_equal(cards.read(0, block, (64,), "float64"), x)


def test_an_upload_that_nobody_finishes_does_not_keep_its_target(cards, rng):
    x, kept, dropped = rng.normal(size=64), cards.allocate(0, 512), cards.allocate(1, 512)
    cards.upload(x, range(64), "float64", [dropped, kept], 0)
    dropped = weakref.ref(dropped)
    assert dropped() is None
    cards.synchronize()
    np.testing.assert_array_equal(cards.read(0, kept, (64,), "float64"), x)


@pytest.mark.parametrize("epochs", [1, 2], ids=["streamed", "stored"])
def test_an_interrupt_while_waiting_for_rows_leaves_no_upload_behind(cards, epochs, monkeypatch):
    """The traceback stays, as in a notebook. Whatever thread collected it would otherwise have to finish them."""
    monkeypatch.setattr("mirrored.training.data.array_feed.CHUNK_BYTES", 1)
    finishes, finish = [], type(cards)._finish_upload

    def finish_upload(self, uploads):
        finishes.append(self)
        if len(finishes) == 1:
            raise KeyboardInterrupt
        finish(self, uploads)

    monkeypatch.setattr(type(cards), "_finish_upload", finish_upload)
    with mirrored.MirroredStrategy(), pytest.raises(KeyboardInterrupt) as caught:
        small_model().fit(*small_data(), 8, epochs, verbose=0)
    assert caught.tb
    assert not finishes[0]._staging._unsent
