"""Rough times for work and for transfers. They only have to rank the ways of doing one thing."""

from itertools import combinations

from mirrored.compiler.program import Instruction, Program, with_repeats
from mirrored.devices.interconnect import Processor, Topology
from mirrored.devices.links import link_model
from mirrored.graph import dtypes
from mirrored.graph.tensor import Node

_LAUNCH_SECONDS = 2e-6
_MOST_BUCKET_BYTES = 1 << 24


def instruction_seconds(instruction: Instruction | Node, processor: Processor) -> float:
    """A roofline estimate: a launch, plus the longer of the arithmetic and the memory traffic."""
    op = instruction.op if isinstance(instruction, Node) else instruction.primitive
    inputs, outputs = instruction.inputs, instruction.outputs
    nbytes = sum(x.nbytes for x in inputs) + sum(y.nbytes for y in outputs)
    rate = processor.half_flops if inputs and inputs[0].dtype in dtypes.HALF_PRECISION else processor.float_flops
    flops = 2 * op.cost(*inputs, *outputs) if op.cost else 0
    return _LAUNCH_SECONDS + max(flops / rate, nbytes / processor.memory_bytes)


class Costs:
    """Estimates of the seconds that one replica spends to communicate or to update a weight's data."""

    _EXPOSED = 0.5  # the share of a transfer that does not hide behind the products

    def __init__(self, topology: Topology) -> None:
        self.replicas, self.processor = len(topology.names), topology._speeds.processor
        self.are_alike = topology._speeds.alike
        pairs = combinations(range(self.replicas), 2)
        self._link = min((link_model(topology, *pair) for pair in pairs), default=topology._speeds.within_device)

    @property
    def bucket_bytes(self) -> float:
        """The size of a gradient bucket: enough to amortize latency, but no more, as nothing hides the last one."""
        return min(4 * self.replicas * self._link.latency * self._link.bytes_a_second, _MOST_BUCKET_BYTES)

    def step_seconds(self, program: Program) -> float:
        """The time of the first replica's kernels, plus the part of its transfers that does not overlap them."""
        own = [(i, times) for i, times in with_repeats(program.instructions) if i.stream.replica == 0]
        pulled = sum(n * (i.outputs[0].nbytes if i.op == "copy" else i.attrs.get("bytes_sent", 0)) for i, n in own)
        work = sum(times * instruction_seconds(i, self.processor) for i, times in own if i.op != "copy")
        return work + self._EXPOSED * pulled / self._link.bytes_a_second

    def passing(self, nbytes: float) -> float:
        """The time to read or write this much device memory."""
        return nbytes / self.processor.memory_bytes

    def pulling(self, nbytes: float, in_bucket: bool = False) -> float:
        """The full time to fetch the others' shards of a tensor of this size. In a bucket, latency is paid anyway."""
        latency = 0 if in_bucket else self._link.latency
        return (self.replicas - 1) * (latency + nbytes / self.replicas / self._link.bytes_a_second)

    def gathering(self, nbytes: float, in_bucket: bool = False) -> float:
        """The exposed time of an all-gather."""
        return self._EXPOSED * self.pulling(nbytes, in_bucket)

    def scattering(self, nbytes: float, in_bucket: bool = False) -> float:
        """The exposed time of a reduce-scatter: fetching the others' terms of one's own shard, and summing them."""
        return self.gathering(nbytes, in_bucket) + self.passing(nbytes * (1 + 1 / self.replicas))

    def reducing(self, nbytes: float) -> float:
        """The exposed time of an all-reduce in a bucket."""
        return self.scattering(nbytes, in_bucket=True) + self.gathering(nbytes, in_bucket=True)
