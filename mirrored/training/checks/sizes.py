"""Refusing steps with tensors that are too large for some kernels. The limit is the same on every back end."""

import math

from mirrored.graph.subgraph import all_nodes
from mirrored.graph.tensor import Tensor
from mirrored.graph.trace import Trace

_LIMIT = 2**31


def check_sizes(trace: Trace, inputs: list[Tensor]) -> None:
    for x in inputs:
        if x.size >= _LIMIT * x.shape[0]:
            raise ValueError(
                f"One row of the data has shape {x.shape[1:]}: 2^31 elements or more. Split it into several."
            )
    nodes = list(all_nodes(trace.nodes))
    huge = {shape for shape in {x.shape for n in nodes for x in n.inputs + n.outputs} if math.prod(shape) >= _LIMIT}
    for node in nodes if huge else ():
        for x in node.inputs + node.outputs:
            if x.shape in huge and (max(x.shape) >= _LIMIT or not node.op.takes_huge_tensors):
                unit = "along one axis" if node.op.takes_huge_tensors else "in a tensor"
                raise ValueError(
                    f"`{node.op.name}` takes fewer than 2^31 elements {unit}, but got shape {x.shape}. "
                    "Lower `batch_size` and set `gradient_accumulation_steps` to make up for it, or split the tensor."
                )
