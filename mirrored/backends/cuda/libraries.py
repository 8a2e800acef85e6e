"""Which instructions go to cuBLASLt and cuDNN, and the kernels that are kept for them."""

import importlib
from collections import OrderedDict
from functools import partial
from typing import Any

from mirrored.backends.cuda import driver, tuning
from mirrored.backends.cuda.launches import Address
from mirrored.backends.cuda.planning import LibraryCall
from mirrored.compiler.program import Instruction
from mirrored.config import Settings
from mirrored.devices.device import Device
from mirrored.devices.state import per_process
from mirrored.graph.tensor import Node
from mirrored.version import __version__

_CONVOLUTIONS = ("conv", "conv_input_grad", "conv_filter_grad")
_MOST_KERNELS = 2048


@per_process
def _chosen() -> OrderedDict[tuple[driver.Context, Settings, str], tuning.LibraryKernel | None]:
    """The kernel for each problem, least recently used first."""
    return OrderedDict()


@per_process
def cublas() -> Any:
    return importlib.import_module("mirrored.backends.cuda.cublas")


@per_process
def cudnn() -> Any:
    """Imported on first use: a model with no convolution never loads cuDNN."""
    return importlib.import_module("mirrored.backends.cuda.cudnn")


_LIBRARIES = {"matmul": cublas, **dict.fromkeys((*_CONVOLUTIONS, "attention", "attention_grad"), cudnn)}


def has_kernel(device: Device, node: Node) -> bool:
    """Whether a library can run this node on this card."""
    fits = _CONDITIONS.get(node.op.name)
    return node.op.name in _LIBRARIES and (fits is None or fits(device, node))


def _fits_fused_attention(device: Device, node: Node) -> bool:
    q, k, v = node.inputs[:3]
    sizes_fit = all(x.shape[3] % 8 == 0 and x.shape[3] <= 128 for x in (q, v))
    lengths_fit = min(q.shape[1], k.shape[1]) > 1 and (q.shape[1] == k.shape[1] or not node.attrs["causal"])
    # From compute capability 10 on, the backward pass is deterministic only in recent versions.
    known = device.capability >= (8, 0) and (device.capability < (10, 0) or cudnn().version() >= 91800)
    return sizes_fit and lengths_fit and known


_CONDITIONS = dict.fromkeys(("attention", "attention_grad"), _fits_fused_attention)


def library_call(
    instruction: Instruction, address: Address, stream: driver.Stream, settings: Settings
) -> LibraryCall | None:
    """None if a kernel of ours has to do it. Choosing runs candidates on `stream`, on the real buffers."""
    if instruction.op not in _LIBRARIES:
        return None
    library, context, buffers = (
        _LIBRARIES[instruction.op](),
        stream.context,
        (*instruction.inputs, *instruction.outputs),
    )
    tf32 = settings.tf32 and context.device.capability >= (8, 0)
    operands = [(buffer.shape, buffer.strides, buffer.dtype) for buffer in buffers]
    problem = f"{__version__} {library.version()} {instruction.op} {operands} {instruction.attrs} {tf32}"
    addresses, chosen = list(map(address, buffers)), _chosen()
    with driver.exclusive, context:
        if (context, settings, problem) not in chosen:
            candidates = library.candidates(context, instruction, tf32)
            chosen[context, settings, problem] = tuning.choose(
                problem, candidates, addresses, stream, settings.autotune
            )
        chosen.move_to_end((context, settings, problem))
        kernel = chosen[context, settings, problem]
        if len(chosen) > _MOST_KERNELS:
            chosen.popitem(last=False)
    if kernel is None and instruction.op not in _CONVOLUTIONS:
        raise RuntimeError(f"{context.device.model} has no deterministic kernel for {instruction.op} on {operands}.")
    return None if kernel is None else LibraryCall(partial(kernel.run, addresses), kernel.scratch_bytes)
