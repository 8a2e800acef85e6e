from dataclasses import replace

import pytest

from mirrored.compiler.program import HOST, Buffer, Instruction, Program, Slot, StreamId
from mirrored.compiler.schedule import in_order_of_time
from mirrored.compiler.simulation import network_of, simulate
from mirrored.devices import links
from mirrored.devices.interconnect import NVLINK, PCIE

BYTES = 1 << 24
SLOT = Slot("exchange")


def copy(source, target, stream=1, waits=(), slots=(SLOT, SLOT)):
    ends = [(Buffer.dense(r, slot, (BYTES,), "uint8"),) for r, slot in zip((source, target), slots, strict=True)]
    return Instruction("copy", StreamId(target, stream), *ends, waits=waits)


def work(replica, stream=0, waits=()):
    return Instruction("matmul", StreamId(replica, stream), (), (), waits=waits)


def seconds(instructions, names=("gpu:0", "gpu:1", "gpu:2"), link="NVLink"):
    """Each piece of work takes one second."""
    program = Program(instructions, (), {}, {}, set(), [])
    return simulate(program, [1.0] * len(instructions), network_of(links.uniform(names, link)))


def test_lanes_overlap_until_they_wait():
    once = BYTES / NVLINK.bytes_a_second + NVLINK.latency
    assert seconds([work(0), work(0), work(1), work(0, stream=2)]) == 2
    assert seconds([work(0), copy(0, 1, waits=(0,)), work(1), work(1)]) == 2
    assert seconds([work(0), copy(0, 1, waits=(0,)), work(1, waits=(1,))]) == pytest.approx(2 + once, abs=1e-9)


@pytest.mark.parametrize(
    ("copies", "turns"),
    [([copy(0, 1), copy(1, 0)], 1), ([copy(0, 1), copy(0, 2)], 2), ([copy(0, 2), copy(1, 2, stream=0)], 2)],
)
def test_copies_that_share_a_port_queue(copies, turns):
    assert seconds(copies) == pytest.approx(turns * BYTES / NVLINK.bytes_a_second + NVLINK.latency)


def test_a_copy_does_not_queue_behind_one_that_starts_later():
    assert seconds([work(0), copy(0, 1, waits=(0,)), copy(0, 2), work(2, waits=(2,))]) < 1 + 1e-4


@pytest.mark.parametrize(("names", "turns"), [(["gpu:0", "gpu:1"], 1), (["gpu:0/1of2", "gpu:0/2of2"], 2)])
def test_slices_share_their_cards_way_to_the_host(names, turns):
    found = seconds([copy(r, r, slots=(SLOT, HOST)) for r in range(2)], names, links.NO_ACCESS)
    assert found == pytest.approx(turns * BYTES / PCIE[4].bytes_a_second + PCIE[4].latency)


def test_a_small_copy_to_the_host_does_not_queue():
    ends = [(Buffer.dense(0, slot, (256,), "uint8"),) for slot in (SLOT, HOST)]
    behind = [copy(0, 0, slots=(SLOT, HOST)), Instruction("copy", StreamId(0), *ends), work(0)]
    assert seconds(behind, link=links.NO_ACCESS) == pytest.approx(1 + PCIE[4].latency, abs=1e-7)


def test_instructions_are_issued_as_they_start_and_keep_their_waits():
    runs = [copy(r, r, stream=3, slots=(SLOT, HOST)) for r in (0, 0, 1, 1)]
    fetch, first = copy(0, 1, waits=(1,), slots=(HOST, SLOT)), copy(1, 1, stream=0)
    topology = links.uniform(["gpu:0/1of2", "gpu:0/2of2"], links.NO_ACCESS)
    topology = replace(topology, links=((links.SAME_DEVICE, links.NO_ACCESS), (links.NO_ACCESS, links.SAME_DEVICE)))
    listed = in_order_of_time(Program([*runs, fetch, first], (), {}, {}, set(), []), topology).instructions
    assert listed[:5] == [runs[0], runs[2], first, runs[1], runs[3]]
    assert [listed[position] for position in listed[5].waits] == [runs[1]]
