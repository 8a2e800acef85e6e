import json
from collections import defaultdict
from itertools import pairwise

import numpy as np
import pytest

import mirrored
from mirrored import MirroredStrategy
from mirrored.backends import spans
from mirrored.callbacks import LambdaCallback, Timeline
from tests import fake_driver
from tests.devices.workloads import fitted, small_data, small_model
from tests.helpers import replicas


def read(path, phase="X"):
    return [event for event in json.loads(path.read_text())["traceEvents"] if event["ph"] == phase]


def timed_step(strategy):
    with strategy:
        model = fitted()
    with spans.recording(runs := []):
        model._programs.function("train")(small_data(8))
    return runs[0]


def assert_in_order(run, slack):
    """Each instruction is there once, and starts after those that it waits for, on any device."""
    by_position = {position: span for span in run.spans for position in span.positions}
    assert sorted(p for span in run.spans for p in span.positions) == list(range(len(run.program.instructions)))
    for position, instruction in enumerate(run.program.instructions):
        assert all(by_position[other].end <= by_position[position].start + slack for other in instruction.waits)


def test_a_trace_names_the_layer_of_each_product(backend, tmp_path, rng):
    stack = [mirrored.layers.GRU(3, name="memory"), mirrored.layers.Dense(2, name="head")]
    with replicas(backend, 2):
        model = mirrored.Sequential([mirrored.Input((3, 4)), *stack], name="net")
        model.compile("sgd", "mse")
    model.fit(rng.random((4, 3, 4)), rng.random((4, 2)), verbose=0, callbacks=[Timeline(tmp_path / "trace.json")])
    named = {event["args"]["layer"] for event in read(tmp_path / "trace.json") if event["name"] == "matmul"}
    assert named == {"net/memory", "net/head", "gradient of net/memory", "gradient of net/head"}


@pytest.mark.parametrize("all_reduce", ["auto", "host"])
def test_a_trace_shows_each_stream_and_changes_no_result(backend, all_reduce, tmp_path):
    weights = []
    for callbacks in [], [Timeline(tmp_path / "new" / "trace.json", steps=2)]:
        mirrored.utils.set_random_seed(0)
        with MirroredStrategy(replicas(backend, 2).devices, all_reduce=all_reduce):
            weights.append(fitted(epochs=2, validation_data=small_data(5), callbacks=callbacks).get_weights())
    for plain, traced in zip(*weights, strict=True):
        np.testing.assert_array_equal(plain, traced)
    events, streams = read(tmp_path / "new" / "trace.json"), defaultdict(list)
    for event in events:
        streams[event["pid"], event["tid"]].append(event)
    assert {event["args"]["step"] for event in events} == {2, 3}
    copies = {event["name"] for event in events if event["cat"] == "copy"}
    through_host = {"copy to host", "copy from host"}
    assert copies == (through_host if all_reduce == "host" else {"copy from replica 0", "copy from replica 1"})
    assert {event["pid"] for event in events if event["name"] == "matmul" and event["dur"] > 0} == {1, 2}
    named = {(e["pid"], e["tid"]) for e in read(tmp_path / "new" / "trace.json", "M") if e["name"] == "thread_name"}
    assert set(streams) == named
    assert all(a["ts"] + a["dur"] <= b["ts"] + 1e-6 for stream_id in streams.values() for a, b in pairwise(stream_id))


@pytest.mark.parametrize("slices", [False, True])
def test_the_clocks_of_cards_and_slices_are_aligned(machine, slices):
    machine(3)
    run = timed_step(MirroredStrategy(mirrored.device(1).split(3) if slices else [2, 0, 1]))
    assert_in_order(run, 0)
    starts = [[s.start for s in run.spans if run.program.instructions[s.positions[0]].stream[0] == r] for r in range(3)]
    assert [min(each) for each in starts] == pytest.approx([fake_driver.SIGNAL_MS / 1000] * 3)


def test_plain_launches_are_timed_too(machine):
    record = machine(2)
    record.driver.cuGraphInstantiate = lambda *_: record.driver.real.CUresult.CUDA_ERROR_NOT_SUPPORTED
    with pytest.warns(UserWarning, match="plain launches"):
        assert_in_order(timed_step(MirroredStrategy()), 0)


@pytest.mark.gpu
@pytest.mark.filterwarnings("error", "ignore:.*Sharing a card")  # tests that run beside this one may claim the card
def test_slices_are_timed_inside_the_graph():
    run = timed_step(MirroredStrategy(mirrored.device("gpu").split(2)))
    assert_in_order(run, slack=max(span.end for span in run.spans) / 4)


def test_only_the_fits_own_steps_are_traced(tmp_path):
    model, (x, y) = small_model(), small_data()
    inner = LambdaCallback(on_train_batch_end=lambda *_: model.predict(x, verbose=0))
    model.fit(x, y, 12, verbose=0, callbacks=[inner, Timeline(tmp_path / "short.json")])
    assert {event["args"]["step"] for event in read(tmp_path / "short.json")} == {0, 1}

    failing = LambdaCallback(on_train_batch_end=lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        model.fit(x, y, 12, verbose=0, callbacks=[failing, Timeline(tmp_path / "failed.json")])
    assert spans.recorder.get() is None


def test_bad_arguments(tmp_path):
    for name, value in [("steps", 0), ("skip", -1), ("skip", 1.5)]:
        with pytest.raises(ValueError, match=name):
            Timeline("trace.json", **{name: value})
    with pytest.raises(IsADirectoryError, match="must name a file"):
        fitted(callbacks=[Timeline(tmp_path)])
    with pytest.warns(UserWarning, match="was not written"):
        small_model().fit(iter([small_data()]), verbose=0, callbacks=[Timeline(tmp_path / "trace.json")])
