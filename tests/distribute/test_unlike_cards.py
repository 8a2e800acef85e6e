"""Cards that differ in speed, in memory and in how their libraries round."""

from functools import partial

import numpy as np
import pytest

import mirrored
from mirrored import MirroredStrategy, layers, ops
from mirrored.backends.numpy import backend as numpy_backend
from mirrored.compiler.layouts import even_parts, weighted_parts
from mirrored.devices import balancing, links, speeds
from mirrored.distribute import allotment
from tests.cluster import scripts
from tests.cluster.jobs import launch, rank
from tests.cluster.test_training import assert_close as assert_nests_close
from tests.compiler.test_check import run_checked_and_shuffled
from tests.devices.workloads import small_data, small_model
from tests.fake_driver.machine import Traits
from tests.helpers import replicas
from tests.test_promises import assert_close, assert_mirrored
from tests.test_random_models import run

GB = 1 << 30
SLOW, FAST = Traits("Slow", (8, 6), 8 * GB, 28, 192), Traits("Fast", (8, 6), 24 * GB, 126, 384)  # 1 : 3


def rows_of(strategy, batch=120):
    with strategy:
        return [row.rows for row in small_model().plan(batch)._rows]


def test_parts_follow_their_weights(rng):
    for total in range(40):
        weights = rng.exponential(size=rng.integers(1, 6)) ** 3
        parts = weighted_parts(total, weights)
        assert [row for part in parts for row in part] == list(range(total))
        assert np.abs([len(part) for part in parts] - total * weights / weights.sum()).max() < 1
        assert weighted_parts(total, [0.1] * len(weights)) == even_parts(total, len(weights))


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("options", [{}, {"shard_weights": True, "all_reduce": "host"}], ids=["plain", "sharded"])
def test_any_split_gives_one_answer(backend, seed, options):
    """Also when it leaves the first replica, or one in the middle, no row."""
    split = [[1, 1000, 500], [3, 0.001, 1], [1, 2, 4], [9, 2, 1]][seed]
    model, got = run(200 + seed, MirroredStrategy(replicas(backend, 3).devices, batch_split=split, **options))
    assert_close(got, run(200 + seed, mirrored.device("cpu"))[1])
    assert_mirrored(model, 3)


@pytest.mark.parametrize("source", ["streamed", "stored", "batches"])
def test_every_feed_follows_the_split(machine, source):
    machine(2, computes=True)
    (x, y), results = small_data(29), []
    batches = [(x[:20], y[:20]), (x[20:], y[20:])]
    for scope in (mirrored.device("cpu"), MirroredStrategy(batch_split=np.array([1, 3]))):
        mirrored.utils.set_random_seed(0)
        with scope:
            model = small_model()
        model.fit(*([batches] if source == "batches" else [x, y, 8]), epochs=1 + (source == "stored"), verbose=0)
        results.append([*model.get_weights(), model.predict(x, 8, verbose=0)])
    assert_close(*results)


@pytest.mark.parametrize(
    "split", ["even", "12", None, 2, [], [1], [1, 2, 3], [1, 0], [1, -1], [1, np.nan], [1, True], {1, 2}]
)
def test_a_bad_split_is_refused(split):
    with pytest.raises(ValueError, match=r"`batch_split` must be 'auto', or .* each of the 2 replicas"):
        MirroredStrategy(["cpu"] * 2, batch_split=split)


def test_a_split_holds_only_for_its_own_devices():
    with MirroredStrategy(["cpu"] * 2, batch_split=[3, 1]) as strategy:
        model = small_model()
    assert rows_of(strategy) == [90, 30]
    assert [row.rows for row in model.plan(120, "2xpcie4")._rows] == [60, 60]
    for devices, counts in ((None, 2), (["cpu"] * 3, 3)):
        assert len(mirrored.scaling(model, *small_data(), 8, devices=devices).rows) == counts


@pytest.mark.parametrize(
    ("cards", "rows"),
    [
        ([SLOW, SLOW], [60, 60]),
        ([SLOW, FAST], [24, 96]),
        ([FAST, SLOW, SLOW], [80, 20, 20]),
        ([SLOW, FAST._replace(memory_total=10 * GB)], [45, 75]),
        ([SLOW, FAST._replace(memory_total=6 * GB)], [60, 60]),
        ([SLOW, FAST._replace(bus_width=0)], [60, 60]),
    ],
)
def test_auto_follows_speed_as_far_as_memory_allows(machine, cards, rows):
    machine(len(cards)).unlike = dict(enumerate(cards))
    assert rows_of(MirroredStrategy()) == rows
    assert set(rows_of(MirroredStrategy(sync_batch_norm=False))) == {120 // len(cards)}
    gpus = mirrored.list_devices("gpu")
    assert allotment.shares([allotment.offer((gpu,)) for gpu in gpus], gpus) == balancing.shares_of(
        MirroredStrategy()._placement
    )


def test_auto_follows_the_sizes_of_slices(machine):
    machine(1)
    assert rows_of(MirroredStrategy([mirrored.device(0).split(2)[0], mirrored.device(0).split(4)[3]])) == [84, 36]


def rounding_differently(patch, first=0):
    """Every replica but number 0 gets products that are off by a rounding."""
    bind = numpy_backend.bind

    def bind_unlike(instruction, program, blocks):
        call = bind(instruction, program, blocks)
        if not instruction.primitive.is_library_call or first + instruction.stream.replica == 0:
            return call
        (y,), (home, offset) = instruction.outputs, program.locate(instruction.outputs[0])
        values = np.ndarray(y.shape, y.dtype, blocks[y.replica, home], offset + y.offset)
        return lambda: (call(), np.nextafter(values, np.inf, out=values))

    patch(numpy_backend, "bind", bind_unlike)


def trained_with_repeated_products(strategy):
    """A regularizer and a recurrent layer multiply weights alone, and the last batch has one row."""
    mirrored.utils.set_random_seed(0)
    x, y = small_data(17)
    gram = lambda w: 0.1 * ops.sum(ops.square(ops.transpose(w) @ w))  # noqa: E731
    stack = [layers.Reshape((4, 2)), layers.SimpleRNN(5), layers.Dense(3, kernel_regularizer=gram)]
    with strategy:
        model = mirrored.Sequential([mirrored.Input((8,)), *stack])
        model.compile(mirrored.optimizers.SGD(0.1), "mse")
        model.fit(x, y, 8, 2, verbose=0)
    return model


@pytest.mark.parametrize("all_reduce", ["direct", "tree", "host"])
def test_unlike_cards_stay_mirrored(monkeypatch, all_reduce):
    strategy = MirroredStrategy(["cpu"] * 3, all_reduce=all_reduce)
    wanted = trained_with_repeated_products(mirrored.device("cpu")).get_weights()
    rounding_differently(monkeypatch.setattr)
    with pytest.raises(AssertionError):  # while they are taken to be alike
        assert_mirrored(trained_with_repeated_products(strategy), 3)
    monkeypatch.setattr(speeds, "are_alike", lambda devices: len(devices) == 1)
    assert_mirrored(trained_with_repeated_products(strategy), 3)
    run_checked_and_shuffled(links.usable(strategy._placement), 0, monkeypatch)
    assert_close(trained_with_repeated_products(strategy).get_weights(), wanted)


def test_only_the_first_of_unlike_cards_multiplies_a_single_row(machine):
    record = machine(2, computes=True)
    record.unlike = {0: SLOW, 1: FAST}
    with MirroredStrategy():
        model = small_model()
        model.train_on_batch(*small_data(1))
    assert {card for card, _ in record.cublas.ran} == {0}
    assert_mirrored(model, 2)


def on_unlike_workers():
    rounding_differently(setattr, rank())
    allotment.are_alike = lambda devices: False
    strategy = partial(mirrored.MultiWorkerMirroredStrategy, timeout=100)
    refusal = scripts.failure(lambda: strategy(batch_split=[1, 1 + rank()]))
    weights = trained_with_repeated_products(strategy(batch_split=[1, 3])).get_weights()
    mirrored.utils.set_random_seed(0)
    return refusal, weights, scripts.uneven_and_empty_shards(strategy(batch_split=[1, 9]))


def test_unlike_workers_stay_mirrored_under_any_split(tmp_path):
    job = launch(2, on_unlike_workers, folder=tmp_path)
    assert job.status == 0
    (refusal, *chief), (_, *other) = job.results
    assert "`batch_split`" in refusal
    assert_nests_close(other, chief, tolerance=0)
    assert_close(chief[0], trained_with_repeated_products(mirrored.device("cpu")).get_weights())
    mirrored.utils.set_random_seed(0)
    assert_nests_close(chief[1], scripts.uneven_and_empty_shards(replicas("cpu")))
