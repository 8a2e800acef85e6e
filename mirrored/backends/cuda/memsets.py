"""Turning the small memsets that libraries put before their kernels into kernels, in a graph that has been captured.

From one kernel to the next takes a microsecond, but to a memset and back takes several.
"""

import ctypes
from collections.abc import Callable, Sequence
from typing import Any

from mirrored.backends.cuda import driver, handwritten
from mirrored.backends.cuda.driver import Context, DeviceMemory
from mirrored.devices import cards

_MOST_BYTES = 1 << 18


def replace_memsets(graph: Any, scratches: Sequence[DeviceMemory]) -> None:
    """Replace the memsets of scratch memory, whose address tells their context. That must have `bytes.cu` loaded."""
    if (cards.driver_version() or 0) < 12030:
        return
    api, context = driver.bindings(), scratches[0].context
    for node in _listed(context, api.cuGraphGetNodes, graph):
        if context.call(api.cuGraphNodeGetType, node) != api.CUgraphNodeType.CU_GRAPH_NODE_TYPE_MEMSET:
            continue
        memset = context.call(api.cuGraphMemsetNodeGetParams, node)
        address, nbytes = int(memset.dst), memset.width * memset.elementSize
        owner = next((block.context for block in scratches if 0 <= address - block.address < block.nbytes), None)
        if owner and memset.value == 0 and memset.height == 1 and nbytes <= _MOST_BYTES:
            _replace(owner, graph, node, address, nbytes)


def _replace(context: Context, graph: Any, node: Any, address: int, nbytes: int) -> None:
    api, launch = driver.bindings(), handwritten.zero(address, nbytes)
    before, after = (
        _listed(context, f, node) for f in (api.cuGraphNodeGetDependencies, api.cuGraphNodeGetDependentNodes)
    )
    parameters, pointers = api.CUDA_KERNEL_NODE_PARAMS(), driver.KernelParameters(launch.args, bytes(8))
    parameters.func = context.kernel(launch.source, launch.name).handle
    parameters.kernelParams = ctypes.addressof(pointers)
    parameters.gridDimX, parameters.gridDimY, parameters.gridDimZ = *launch.grid, 1
    parameters.blockDimX, parameters.blockDimY, parameters.blockDimZ = *launch.block, 1
    kernel = context.call(api.cuGraphAddKernelNode, graph, before, len(before), parameters)
    join = getattr(api, "cuGraphAddDependencies_v2", None) or api.cuGraphAddDependencies  # its name in CUDA 13
    for follower in after:
        context.call(join, graph, [kernel], [follower], None, 1)
    context.call(api.cuGraphDestroyNode, node)


def _listed(context: Context, function: Callable[..., Any], owner: Any) -> list[Any]:
    """Call a driver function that returns a list: once for the length, and once for the items."""
    count = context.call(function, owner, 0)[-1]
    return list(context.call(function, owner, count)[0]) if count else []
