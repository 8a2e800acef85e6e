"""Which instructions go to cuBLASLt and cuDNN, the kernels kept for them, and what runs where they have none."""

import importlib
import warnings
from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from mirrored.backends.base import NoKernelError
from mirrored.backends.cuda import driver, filter_tiles, spot_check, support, tuning
from mirrored.backends.cuda.launches import Address
from mirrored.backends.cuda.planning import LibraryCall
from mirrored.compiler.program import Instruction
from mirrored.config import Settings
from mirrored.devices.device import Device
from mirrored.devices.state import per_process
from mirrored.graph.attention import is_plain
from mirrored.graph.tensor import Node
from mirrored.version import __version__

_MOST_KERNELS = 2048


@per_process
def cublas() -> Any:
    return importlib.import_module("mirrored.backends.cuda.cublas")


@per_process
def cudnn() -> Any:
    """Imported on first use: a model with no convolution never loads cuDNN."""
    return importlib.import_module("mirrored.backends.cuda.cudnn")


_ATTENTION = ("attention", "attention_grad")
_LIBRARIES = {"matmul": cublas, **dict.fromkeys(("conv", "conv_input_grad", "conv_filter_grad", *_ATTENTION), cudnn)}


@dataclass
class _Findings:
    # By context, settings and problem, least recently used first. None where the library has no kernel.
    kernels: OrderedDict[Hashable, tuning.LibraryKernel | None] = field(default_factory=OrderedDict)
    refused_attention: set[Hashable] = field(default_factory=set)
    warned_of: set[Hashable] = field(default_factory=set)


findings = per_process(_Findings)


def has_kernel(device: Device, node: Node) -> bool:
    """Whether a library can run this node on this card, as far as is known before it is asked."""
    if node.op.name in _ATTENTION:
        return device.capability >= (8, 0) and _fits_fused_attention(node) and _may_fuse_attention(device, node)
    return node.op.name in _LIBRARIES


def _fits_fused_attention(node: Node) -> bool:
    q, k, v = node.inputs[:3]
    sizes_fit = all(x.shape[3] % 8 == 0 and x.shape[3] <= 128 for x in (q, v))
    lengths_fit = min(q.shape[1], k.shape[1]) > 1 and (q.shape[1] == k.shape[1] or not node.attrs["causal"])
    return is_plain(node) and sizes_fit and lengths_fit


def _may_fuse_attention(device: Device, node: Node) -> bool:
    op, keys = node.op.name, node.inputs[1].shape[1]
    if reason := support.attention_obstacle(device, cudnn().version(), op == "attention_grad", keys):
        _warn_of_fallback(device, op, reason)
    return not reason and _attention_problem(device, op, node) not in findings().refused_attention


def _attention_problem(device: Device, op: str, use: Node | Instruction) -> Hashable:
    """The same for a node and for each replica's instruction, which has only some of its rows."""
    return device.model, op, use.attrs["causal"], *((x.shape[1:], x.dtype) for x in use.inputs[:3])


def library_call(
    instruction: Instruction, address: Address, stream: driver.Stream, settings: Settings, must_match: bool
) -> LibraryCall | None:
    """None if a kernel of ours has to do it. Choosing runs candidates on `stream`, on the real buffers.

    `must_match` says that other replicas compute the same, and must get the same bits.
    """
    if instruction.op not in _LIBRARIES or filter_tiles.beats_library(instruction, stream.context.device.capability):
        return None
    device, addresses = stream.context.device, list(map(address, (*instruction.inputs, *instruction.outputs)))
    with driver.exclusive, stream.context:
        kernel = _kept_or_chosen(instruction, addresses, stream, settings, must_match)
    if kernel is None and instruction.op in _ATTENTION:
        raise _refuse_attention(device, instruction)
    return None if kernel is None else LibraryCall(partial(kernel.run, addresses), kernel.scratch_bytes)


def _kept_or_chosen(
    instruction: Instruction, addresses: list[int], stream: driver.Stream, settings: Settings, must_match: bool
) -> tuning.LibraryKernel | None:
    library, context, kept = _LIBRARIES[instruction.op](), stream.context, findings().kernels
    tf32 = settings.tf32 and context.device.capability >= (8, 0)
    operands = [(buffer.shape, buffer.strides, buffer.dtype) for buffer in (*instruction.inputs, *instruction.outputs)]
    problem = f"{__version__} {library.version()} {instruction.op} {operands} {instruction.attrs} {tf32}"
    if (key := (context, settings, problem)) not in kept:
        try:
            candidates = _candidates(library, context, instruction, tf32)
            choice = tuning.choose(
                problem,
                candidates,
                addresses,
                stream,
                settings.autotune,
                must_match,
                partial(spot_check.agrees, instruction, addresses, stream),
                settings.is_thorough,
            )
            if choice.is_makeshift:
                return choice.kernel
            kept[key] = choice.kernel
        except tuning.UnsupportedError as refusal:
            _warn_of_fallback(context.device, instruction.op, str(refusal))
            kept[key] = None
    kept.move_to_end(key)
    if len(kept) > _MOST_KERNELS:
        kept.popitem(last=False)
    return kept[key]


def _candidates(library: Any, context: driver.Context, instruction: Instruction, tf32: bool) -> tuning.Candidates:
    if reason := support.obstacle(context.device, library.NAME, library.version(), instruction.inputs[0].dtype):
        raise tuning.UnsupportedError(reason)
    if fault := support.release_fault(context.device, library.NAME, library.version()):
        _warn_once(fault, fault)
    return library.candidates(context, instruction, tf32)


def _refuse_attention(device: Device, instruction: Instruction) -> RuntimeError:
    """The first time, compiling the step again will help."""
    problem, refused = _attention_problem(device, instruction.op, instruction), findings().refused_attention
    kind = RuntimeError if problem in refused else NoKernelError
    refused.add(problem)
    return kind(f"cuDNN has no kernel for this {instruction.op} on {device.model}.")


def _warn_of_fallback(device: Device, op: str, reason: str) -> None:
    library, family = _LIBRARIES[op](), op.partition("_")[0]
    what, instead = {
        "matmul": ("a matrix product", "a much slower kernel of mirrored's"),
        "conv": ("a convolution", "a much slower kernel of mirrored's"),
        "attention": ("fused attention", "separate products, which take more time and memory"),
    }[family]
    release = support.release_name(library.NAME, library.version())
    _warn_once(
        (device.model, family),
        f"{release} cannot run {what} on {device.name}, so it runs as {instead}. The reason: {reason.rstrip('. ')}.",
    )


def _warn_once(subject: Hashable, message: str) -> None:
    if subject not in findings().warned_of:
        findings().warned_of.add(subject)
        warnings.warn(message, stacklevel=2)
