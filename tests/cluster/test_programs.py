"""What is compiled for the workers of a cluster, and what is projected from it."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest

import mirrored
from mirrored import layers
from mirrored.compiler import check
from mirrored.compiler.program import EXCHANGE_STREAM, MAIN_STREAM, Instruction, StreamId
from mirrored.compiler.simulation import network_of
from mirrored.devices import links, memory
from mirrored.devices.device import CPU, Placement
from mirrored.devices.interconnect import Speeds
from mirrored.distribute import allotment
from mirrored.speedup import dry_run
from mirrored.training.compiled import ModelPrograms
from mirrored.training.planning import batch_specs
from tests.cluster.scripts import classifier, data


def deep_model():
    blocks = [layer for _ in range(3) for layer in (layers.Dense(1024, "relu"), layers.BatchNormalization())]
    model = mirrored.Sequential([mirrored.Input((1024,)), *blocks, layers.Dense(3, "softmax")])
    model.compile("sgd", "sparse_categorical_crossentropy")
    return model


def program_of(model, batch, topology, **options):
    return (
        ModelPrograms(model, Placement((CPU,), **options))
        .function("train")
        .program_for(batch_specs(model, batch), topology)
    )


def exchanged(program):
    return [(n, i) for n, i in enumerate(program.instructions) if i.primitive.is_collective]


@pytest.mark.parametrize("batch", [2, 4097])
def test_workers_exchange_the_same_things_one_at_a_time(batch):
    model, sequences = deep_model(), []
    for rank in 0, 2:
        topology = links.of_workers([0, 0, 1], "PCIe", Speeds(), rank)
        program = program_of(model, batch, topology)
        check.check(program, topology)
        earlier = check._ancestors(program)
        assert all(earlier[second] >> first & 1 for (first, _), (second, _) in pairwise(exchanged(program)))
        sequences.append([(i.op, i.stream, i.outputs[0].nbytes) for _, i in exchanged(program)])
    assert sequences[0] == sequences[1]
    assert {stream_id.role for _, stream_id, _ in sequences[0]} == {MAIN_STREAM, EXCHANGE_STREAM}


def test_a_sharded_and_recomputed_program_is_sound_and_scatters_its_gradients():
    model, topology = deep_model(), links.of_workers([0, 0, 1], "PCIe", Speeds(), 1)
    program = program_of(model, 4097, topology, shard_weights=True, recompute=True)
    check.check(program, topology)
    scattered = sum(i.attrs["bytes_sent"] for _, i in exchanged(program) if i.op == "reduce_scatter")
    assert scattered == pytest.approx(2 / 3 * 4 * model.count_params(), rel=0.05)


def test_workers_with_sharded_state_keep_whole_sums_of_dense_gradients_if_there_is_room():
    stack = [layers.Embedding(4096, 128), layers.Flatten(), *(layers.Dense(256, "relu") for _ in range(8))]
    model = mirrored.Sequential([mirrored.Input((2,), dtype="int32"), *stack])
    model.compile(mirrored.optimizers.Adam(gradient_accumulation_steps=4), "mse")
    topology, dense_bytes = links.of_workers([0, 0, 1, 1], "PCIe", Speeds(), 1), 8 * 4 * 256 * 256

    def accumulating_step():
        """The bytes of variables that it holds, those of gradients that it sends, and all that the step needs."""
        function = ModelPrograms(model, Placement((CPU,), shard_weights=True)).function("train")
        loadable = function.loadable_for(batch_specs(model, 8), topology)
        light = loadable.accumulate_only.program
        for program in loadable.program, light:
            check.check(program, topology)
        sent = sum(i.attrs["bytes_sent"] for _, i in exchanged(light) if i.op != "all_gather")
        return light.state_bytes(0), sent, loadable.program.bytes_held(0)

    roomy_state, roomy_sent, needed = accumulating_step()
    mirrored.set_memory_limit(needed - 1, [CPU])
    try:
        tight_state, tight_sent, _ = accumulating_step()
    finally:
        memory.lift_limits()
    assert roomy_sent < dense_bytes / 50 < dense_bytes / 2 < tight_sent
    assert roomy_state - tight_state == 3 / 4 * dense_bytes  # so the table's sum is sharded in both


def test_gradients_travel_beside_the_backward_pass():
    program = program_of(deep_model(), 8192, links.of_workers([0, 1], "PCIe", Speeds()))
    first = next(n for n, i in exchanged(program) if i.outputs[0].nbytes >= 4 << 20)
    earlier = check._ancestors(program)
    assert any(
        i.op == "matmul" and not earlier[n] >> first & 1 for n, i in enumerate(program.instructions[first:], first)
    )


def test_workers_with_unlike_cards_repeat_no_product():
    def topology(*models):
        cards = [mirrored.Device("gpu", uuid=str(number), model=model) for number, model in enumerate(models)]
        return allotment.topology([allotment.Offer("node", (card,), Speeds(), {}) for card in cards], cards, 0, ())

    def repeated(program):
        return [i for i in program.instructions if i.op == "matmul" and i.is_replicated]

    assert repeated(program_of(deep_model(), 4, topology("A", "A")))
    assert not repeated(program_of(deep_model(), 4, topology("A", "B")))


def test_a_plan_for_several_nodes_is_that_of_the_first_worker():
    model = deep_model()
    plan = model.plan(65_537, "2x4xnvlink")
    assert plan.bytes_sent == pytest.approx(2 * 7 / 8 * 4 * model.count_params(), rel=0.02)
    assert [row.split()[:3] for row in repr(plan).splitlines()[1:]] == [["worker", "0", "8,193"]]


@pytest.mark.parametrize("name", ["0x8xnvlink", "2x17xnvlink", "200x8xnvlink", "8xnvlink-100gbit", "2x8xnvlink-0gbit"])
def test_a_bad_cluster_is_refused(name):
    with pytest.raises(ValueError, match="2x8xnvlink"):
        classifier().plan(8, name)


def test_a_collective_goes_at_the_pace_of_its_slowest_link():
    def wire(name):
        instruction = Instruction("all_reduce", StreamId(0), (), (), {"bytes_sent": 1})
        network = network_of(links.usable(Placement((CPU,)), name))
        assert network(replace(instruction, op="matmul")) is None
        return network(instruction).wire

    speeds = [
        wire(name).bytes_a_second for name in ("1x8xnvlink", "2x8xnvlink", "2x1xpcie3-400gbit", "2x2xpcie3-400gbit")
    ]
    assert speeds == [2.5e11, 1.25e10, 5e10, 1.2e10]
    assert wire("1x8xnvlink").latency < wire("2x8xnvlink").latency < wire("16x8xnvlink").latency


def test_scaling_projects_onto_several_nodes(backend, monkeypatch):
    monkeypatch.setattr(dry_run, "_ROUND_SECONDS", 0)
    model = mirrored.Sequential(
        [mirrored.Input((6,)), layers.Dense(512), layers.Dense(512), layers.Dense(3, "softmax")]
    )
    model.compile("sgd", "sparse_categorical_crossentropy")
    weights = model.get_weights()
    report = mirrored.scaling(model, *data(), 1024, devices=[backend], machine="2x2xnvlink-1gbit")
    assert ([row.devices for row in report.rows], report.method) == ([1, 2, 4], "projected")
    assert report.rows[-1].step_seconds > model.plan(1024, "2x2xnvlink-1gbit").bytes_sent / 1.25e8 > 0.005
    assert report.rows[-1].waiting_seconds > report.rows[1].waiting_seconds
    assert all(map(np.array_equal, weights, model.get_weights()))
