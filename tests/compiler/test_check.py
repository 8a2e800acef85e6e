"""Every algorithm on every machine is safe and gives one answer, and the checker sees each planted fault."""

import copy
import warnings
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest

import mirrored
from mirrored import MirroredStrategy
from mirrored.backends.numpy.backend import NumpyBackend
from mirrored.compiler.check import UnsafeProgramError, check
from mirrored.compiler.exchange import copies, routes
from mirrored.compiler.program import StreamId
from mirrored.devices import links
from mirrored.graph.tensor import Tensor
from mirrored.runtime.function import Function
from tests.compiler.orders import run_in_random_order
from tests.compiler.test_random_graphs import plainly, step
from tests.devices.workloads import fitted
from tests.forms import FORMS, force
from tests.helpers import program_of
from tests.machines import MACHINES, build, join_cpus_as
from tests.test_promises import assert_close, assert_mirrored, train, transformer
from tests.test_random_models import run


@pytest.fixture(params=enumerate(MACHINES), ids=MACHINES)
def case(request, machine, monkeypatch):
    """A seed, the machine's record, its cards and their links. Small buckets count as large ones."""
    seed, name = request.param
    monkeypatch.setattr(routes, "ONE_ROUND_BYTES", 256)
    monkeypatch.setattr(routes, "_RING_CHUNK_BYTES", 256)
    record, cards = build(machine, name)
    with warnings.catch_warnings(action="ignore"):
        return seed, record, cards, mirrored.enable_peer_access(cards)


def run_checked_and_shuffled(topology, seed, monkeypatch):
    def load(self, program, blocks, *_):
        check(program, topology)
        loaded = SimpleNamespace(program=program, blocks=blocks)
        return lambda: run_in_random_order(loaded, seed)

    monkeypatch.setattr(NumpyBackend, "load", load)


def test_a_random_model_gives_one_answer_in_a_random_order(case, monkeypatch):
    seed, _, _, topology = case
    wanted = run(100 + seed, mirrored.device("cpu"))[1]
    force(FORMS[-1 - seed % 3], monkeypatch)
    run_checked_and_shuffled(topology, seed, monkeypatch)
    model, got = run(100 + seed, MirroredStrategy(join_cpus_as(topology, monkeypatch)))
    assert_close(got, wanted)
    assert_mirrored(model, len(topology.names))


def test_every_algorithm_on_random_graphs(case, monkeypatch, rng):
    first, _, _, topology = case
    cpus = join_cpus_as(topology, monkeypatch)
    for seed, algorithm in enumerate(["direct", "ring", "tree", "host"], 4 * first):
        x, placement = rng.normal(size=(11, 8)), MirroredStrategy(cpus, all_reduce=algorithm)._placement
        weights = [mirrored.Variable(rng.normal(size=shape), dtype="float64") for shape in ((8, 8), (8,), (8, 1))]

        def body(x, weights=weights, seed=seed):
            return step(x, weights, seed)

        wanted, compiled = plainly(body, x), Function(body, placement).step_for(Tensor(x.shape, "float64"))
        check(compiled.program, links.usable(placement))
        compiled._run = lambda compiled=compiled, seed=seed: run_in_random_order(compiled, seed)
        compiled.write_inputs([x])
        compiled.run()
        assert_close([*compiled.results(), *(weight.numpy() for weight in weights)], wanted, 1e-8)
        assert all(len({w.storage.on_replica(r).tobytes() for r in range(len(cpus))}) == 1 for w in weights)


@pytest.mark.parametrize("algorithm", ["direct", "ring", "tree", "host"])
def test_every_algorithm_carries_shares_and_operands(algorithm, monkeypatch):
    wanted, cpus = train(transformer, mirrored.device("cpu"), epochs=1)[1], ["cpu"] * 4
    strategy = MirroredStrategy(cpus, all_reduce=algorithm)
    monkeypatch.setattr(copies, "_PIECE_BYTES", 512)
    run_checked_and_shuffled(links.usable(strategy._placement), 0, monkeypatch)
    for form in ("sharded", "gathered and sharded"):
        with monkeypatch.context() as patch:
            force(form, patch)
            assert_close(train(transformer, strategy, epochs=1)[1], wanted)


def test_the_cuda_back_end_keeps_to_its_cards_and_their_links(case, monkeypatch):
    seed, record, cards, _ = case
    force(FORMS[seed % len(FORMS)], monkeypatch)
    with MirroredStrategy(cards, all_reduce=["ring", "tree", "auto"][seed % 3]):
        fitted()
    assert record.contexts == {context.card for context in record.graphs[0]} == set(cards)
    assert {card for pair in record.captured_copies for card in pair} >= set(cards)


@cache
def sound_program():
    def body(x):
        for _ in range(3):
            x = mirrored.ops.tanh(x @ (mirrored.ops.transpose(x) @ x))
        return x

    return program_of(body, np.ones((6, 8), "float32"), count=2)


def drop_a_wait(program):
    next(i for i in program.instructions if i.waits).waits = ()


def wait_for_a_later_instruction(program):
    program.instructions[0].waits = (len(program.instructions) - 1,)


def reuse_a_buffer_early(program):
    """On one stream, so that no wait could show it."""
    product = next(i for i in program.instructions if i.op == "matmul" and i.inputs[0].slot.kind == "temporary")
    program.offsets[0, product.outputs[0].slot] = program.offsets[0, product.inputs[0].slot]


def launch_on_the_wrong_device(program):
    program.instructions[0].stream = StreamId(1)


def drop_a_write(program):
    program.instructions[0].outputs = ()


def shrink_the_arena(program):
    program.arena_bytes[1] -= 512


@pytest.mark.parametrize(
    ("plant", "complaint"),
    [
        (drop_a_wait, "does not wait"),
        (wait_for_a_later_instruction, "not issued before"),
        (reuse_a_buffer_early, "reuses memory|does not wait"),
        (launch_on_the_wrong_device, "wrong device"),
        (drop_a_write, "nothing has written"),
        (shrink_the_arena, "outside"),
    ],
)
def test_a_planted_fault_is_caught(plant, complaint):
    program, topology = copy.deepcopy(sound_program()), links.uniform("ab", "NVLink")
    check(program, topology)
    plant(program)
    with pytest.raises(UnsafeProgramError, match=complaint):
        check(program, topology)


def test_early_reuse_is_caught_with_no_race_to_show_it():
    program = program_of(lambda x: x @ x @ x @ x, np.ones((8, 8), "float32"))
    program.offsets = dict.fromkeys(program.offsets, 0)
    with pytest.raises(UnsafeProgramError, match="reuses memory"):
        check(program, links.uniform("a", "NVLink"))


def test_a_copy_over_a_missing_link_is_caught():
    with pytest.raises(UnsafeProgramError, match="a and b, which have no link"):
        check(sound_program(), links.uniform("ab", links.NO_ACCESS))
