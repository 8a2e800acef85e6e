"""all_reduce="nccl" within one process."""

import json

import numpy as np
import pytest

import mirrored
from mirrored import MirroredStrategy, layers, ops
from tests.backends.test_order import trained
from tests.test_promises import assert_close


@pytest.mark.parametrize(("shard_weights", "calls"), [(False, {"all_reduce"}), (True, {"reduce", "broadcast"})])
def test_it_gives_the_cpus_answer_with_no_copy_and_no_race(with_nccl, shard_weights, calls):
    library = with_nccl(4)
    strategy = MirroredStrategy([3, 1, 2], all_reduce="nccl", shard_weights=shard_weights)
    assert_close(trained(strategy), trained(mirrored.device("cpu")))
    assert calls <= set(library.calls)
    assert not library.machine.captured_copies
    assert library.machine.contexts == {1, 2, 3}


def test_the_fake_driver_would_notice_a_graph_that_does_not_wait_for_a_collective(with_nccl, monkeypatch):
    from mirrored.backends.cuda import nccl_executable

    record = with_nccl(2).machine
    record.is_faulty = True
    monkeypatch.setattr(nccl_executable, "_needs", lambda *_: False)
    trained(MirroredStrategy(all_reduce="nccl"))
    assert record.races


def test_a_loop_may_exchange_and_a_maximum_keeps_a_nan(with_nccl):
    def function(x):
        halved = ops.while_loop(lambda x: ops.sum(x[:, 0]) > 1, lambda x: (x / 2,), (x,))[0]
        return halved, ops.max(x, 0)

    x, _ = np.array([[1, 2], [3, np.nan], [5, 6]], "float32"), with_nccl(2)
    with MirroredStrategy(all_reduce="nccl"):
        halved, top = mirrored.function(function)(x)
    np.testing.assert_array_equal(halved, x / 16)
    np.testing.assert_array_equal(top, [5, np.nan])


def test_a_timeline_and_a_plan_show_the_exchange(with_nccl, tmp_path):
    with_nccl(2)
    trained(MirroredStrategy(all_reduce="nccl"), callbacks=[mirrored.callbacks.Timeline(tmp_path / "t.json", 1, 0)])
    assert "copy" in {event.get("cat") for event in json.loads((tmp_path / "t.json").read_text())["traceEvents"]}
    with MirroredStrategy(all_reduce="nccl"):
        model = mirrored.Sequential([mirrored.Input((16,)), layers.Dense(16, use_bias=False)])
        model.compile("sgd", "mse")
        assert 4 * 16 * 16 <= model.plan(1024).bytes_sent < 8 * 16 * 16


def test_a_link_that_has_failed_is_kept_from_nccl(with_nccl):
    library = with_nccl(2)
    library.machine.corrupting = {(0, 1)}
    with pytest.warns(UserWarning, match="Peer copies do not work"):
        MirroredStrategy(all_reduce="nccl").all_reduce([np.ones(3)] * 2)
    assert not library.has_peer_copies


def test_wrong_sums_are_found_before_any_step(with_nccl):
    with_nccl(2).corrupts = True
    with pytest.raises(RuntimeError, match=r"wrong sum of random numbers on gpu:0, gpu:1.*all_reduce='host'"):
        trained(MirroredStrategy(all_reduce="nccl"))


def test_replicas_that_share_a_card_are_refused(machine):
    machine(2)
    for devices in [0, 1, 0], mirrored.device("gpu:0").split(2):
        with pytest.raises(ValueError, match="needs a whole card for each replica"):
            MirroredStrategy(devices, all_reduce="nccl")


def test_on_the_cpu_it_is_as_auto():
    assert_close(trained(MirroredStrategy(["cpu"] * 2, all_reduce="nccl")), trained(mirrored.device("cpu")))


@pytest.mark.gpu
def test_on_every_real_card(request, rng):
    pytest.importorskip("nccl.bindings")
    if request.config.getoption("contexts") > 1:
        pytest.skip("NCCL knows that they are one card")
    strategy, x = MirroredStrategy(all_reduce="nccl"), rng.integers(0, 99, 1000).astype("float32")
    count = strategy.num_replicas_in_sync
    np.testing.assert_array_equal(strategy.all_reduce([x] * count), [x * count] * count)
    np.testing.assert_array_equal(strategy.broadcast(x), [x] * count)
    assert_close(trained(strategy), trained(mirrored.device("cpu")))
