import re

import numpy as np
import pytest

import mirrored
from mirrored import MirroredStrategy, layers, ops, seeds
from mirrored.commands import main
from mirrored.compiler.simulation import Passage, network_of
from mirrored.devices import links
from mirrored.devices.device import CPU
from mirrored.devices.interconnect import LinkModel
from mirrored.speedup import dry_run, projection, survey
from mirrored.speedup.report import Row, Scaling
from tests.devices.workloads import small_data, small_model
from tests.helpers import replicas


@pytest.fixture(autouse=True)
def _brief_timing(monkeypatch):
    monkeypatch.setattr(dry_run, "_ROUND_SECONDS", 0)


class LateDropout(layers.Layer):
    """Building it draws a seed."""

    def build(self, shape):
        self.inner = layers.Dropout(0.5)

    def call(self, x, training=False):
        return self.inner(x, training=training)


def noisy_model(built):
    """It has every kind of state: moving statistics, slots, metric sums, and its own and the global random counter."""
    mirrored.utils.set_random_seed(0)
    noise = layers.Lambda(lambda x: x + mirrored.random.normal(ops.shape(x)))
    stack = [layers.Dense(16), layers.BatchNormalization(), LateDropout(), noise, layers.Dense(3)]
    model = mirrored.Sequential([mirrored.Input((8,)), *stack] if built else stack)
    model.compile(mirrored.optimizers.Adam(use_ema=True), "mse", metrics=["mae"])
    return model


def state_of(model):
    variables = [*model.weights, *model.optimizer.variables, *model._loss_tracker.variables]
    values = [variable.numpy().tobytes() for variable in variables]
    return values, model.optimizer.built, model._placement, model._programs, seeds.get_state()


@pytest.mark.parametrize("machine", [None, "3xpcie3"])
@pytest.mark.parametrize("stage", ["unbuilt", "built", "trained"])
def test_the_model_is_left_unchanged(backend, stage, machine):
    (x, y), devices, weights = small_data(), replicas(backend, 3).devices, []
    for asks in (False, True):
        with replicas(backend, 2):
            model = noisy_model(built=stage != "unbuilt")
        if stage == "trained":
            model.fit(x, y, 8, verbose=0)
        if asks:
            before = state_of(model)
            report = mirrored.scaling(model, x, y, 32, devices=devices[:1] if machine else devices, machine=machine)
            assert state_of(model) == before
        model.fit(x, y, 8, verbose=0)
        weights.append([weight.tobytes() for weight in model.get_weights()])
    assert weights[0] == weights[1]
    assert [row.devices for row in report.rows] == [1, 2, 3]
    assert all(row.speedup == report.rows[0].step_seconds / row.step_seconds > 0 for row in report.rows)
    assert report.method == ("projected" if machine else "measured")
    assert report.method in str(report)


@pytest.mark.parametrize("all_reduce", ["auto", "ring", "tree", "host"])
def test_a_projection_is_own_work_plus_what_the_links_add(backend, all_reduce):
    placement = MirroredStrategy(replicas(backend).devices, all_reduce=all_reduce)._placement
    topology = links.usable(placement, "4xpcie4")
    step = dry_run.DryRun(noisy_model(built=True), small_data(7), placement, topology)

    def slow(instruction):
        return Passage(LinkModel(1e9, 100), 0, ()) if instruction.op == "copy" else None

    assert projection.project(step, step.program, placement.devices, slow).step > 100
    timing = projection.project(step, step.program, placement.devices, network_of(topology))
    assert timing.step >= timing.own_work * (1 - 1e-9)


def test_own_work_reads_zeros_where_transfers_would_land():
    placement = replicas("cpu", 2)._placement
    step = dry_run.DryRun(noisy_model(built=True), small_data(8), placement, links.usable(placement))
    own = step.load(projection.own_work(step.program, 1), [CPU])
    assert {(i.stream.replica, i.op == "copy") for i in own.program.instructions} == {(0, False)}
    next(block for (_, slot), block in own.blocks.items() if slot.kind == "arena")[:] = 255
    own.run()
    assert np.isfinite(own.results()["loss"])


def test_steps_that_only_accumulate_count_towards_the_mean(monkeypatch):
    def copied_bytes(step):
        return 1 + sum(i.inputs[0].nbytes for i in step.program.instructions if i.op == "copy")

    monkeypatch.setattr(survey, "seconds_a_step", copied_bytes)
    waits = []
    for steps in (None, 4):
        model = small_model(width=512)
        model.compile(mirrored.optimizers.SGD(gradient_accumulation_steps=steps), "mse")
        waits.append(mirrored.scaling(model, *small_data(), 512, devices=["cpu"] * 2).rows[1].waiting_seconds)
    assert waits[1] == pytest.approx(waits[0] / 4, rel=0.1)


def test_which_cards_are_used(machine):
    record, model, (x, y) = machine(4), small_model(), small_data()
    with mirrored.device(2):
        assert mirrored.scaling(model, x, y, 8, machine="8xnvlink").rows[-1].devices == 8
    assert record.contexts == {2}
    with MirroredStrategy([2, 3], all_reduce="host"):
        assert "measured on gpu:2, gpu:3" in str(mirrored.scaling(model, x, y, 8))
    assert (record.contexts, record.peers) == ({2, 3}, set())
    assert [row.devices for row in mirrored.scaling(model, x, y, 8).rows] == [1, 2, 4]
    assert "nothing of real links" in " ".join(
        str(mirrored.scaling(model, x, y, 8, devices=mirrored.device(0).split(2))).split()
    )


@pytest.mark.parametrize(
    ("times", "advice"),
    [
        ([(8, 0)], "name a machine"),
        ([(8, 0), (4.2, 0.1), (2.2, 0.1)], "Use 4 devices: they are 3.64 times as fast as one."),
        ([(8, 0), (5, 1), (4.8, 2.4)], "Use 2 devices.* 50% of a step is waiting for the exchange. Mend it."),
        ([(8, 0), (7.9, 0.1)], "Use one device.* too little of the batch"),
    ],
)
def test_advice(times, advice):
    rows = tuple(Row(1 << n, step, 8 / step, waiting) for n, (step, waiting) in enumerate(times))
    assert re.search(advice, Scaling(rows, 8, (CPU,), None, "Mend it.").advice)


def test_bad_arguments():
    model, (x, y) = small_model(), small_data()
    for options, complaint in [
        ({"batch_size": 0}, "batch_size"),
        ({"machine": "two cards"}, "4xpcie4"),
        ({"devices": []}, "empty"),
        ({"y": y[:3]}, "same number of rows"),
        ({"model": mirrored.Sequential([layers.Dense(3)])}, "before `scaling`"),
    ]:
        with pytest.raises(ValueError, match=complaint):
            mirrored.scaling(**{"model": model, "x": x, "y": y, "batch_size": 8} | options)
    with pytest.raises(TypeError, match="must be a Model"):
        mirrored.scaling("model.h5", x, y, 8)


def test_the_command(tmp_path, capsys):
    pytest.importorskip("matplotlib")
    model, file = mirrored.Sequential([mirrored.Input((5,), dtype="int32"), layers.Embedding(9, 4)]), tmp_path / "m.h5"
    command = ["scaling", str(file), "--batch-size", "8"]
    model.save(file)
    assert main(command) == 1
    assert "Save it after `compile`" in capsys.readouterr().err
    model.compile("adam", "sparse_categorical_crossentropy")
    model.save(file)
    assert main([*command, "--devices", "cpu", "cpu"]) == 0
    assert "measured on cpu, cpu" in capsys.readouterr().out
    assert main([*command, "--machine", "4xpcie5", "--plot", str(tmp_path / "plot.png")]) == 0
    assert "projected onto 4xpcie5" in capsys.readouterr().out
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def halved_until_small(x):
    mirrored.debug.print("")
    return ops.while_loop(lambda h: ops.max(ops.abs(h)) > 0.1, lambda h: h / 2, x, maximum_iterations=3)


@pytest.mark.parametrize("machine", [None, "2xpcie4", "2x1xpcie4"])
def test_a_step_that_the_host_takes_part_in(backend, machine):
    model = mirrored.Sequential([mirrored.Input((8,)), layers.Dense(3), layers.Lambda(halved_until_small)])
    model.compile("sgd", "mse")
    report = mirrored.scaling(model, *small_data(), 8, devices=replicas(backend, 2).devices, machine=machine)
    assert [row.step_seconds > 0 for row in report.rows] == [True, True]
