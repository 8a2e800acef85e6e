"""Which instructions go to cuBLASLt, cuDNN and cuFFT, the cache of their kernels, and the fallback to ours."""

import importlib
import warnings
from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from mirrored.backends.cuda import driver, spot_check, support, tuning
from mirrored.backends.cuda.handwritten import targeted
from mirrored.backends.cuda.launches import Address
from mirrored.backends.cuda.planning import LibraryCall
from mirrored.compiler.program import Instruction
from mirrored.config import Settings
from mirrored.devices.device import Device
from mirrored.devices.state import per_process
from mirrored.graph.tensor import Node
from mirrored.version import __version__

_MOST_KERNELS = 2048


@per_process
def cublas() -> Any:
    return importlib.import_module("mirrored.backends.cuda.cublas")


@per_process
def cudnn() -> Any:
    """Our cuDNN module. It is imported on first use, so a model with no convolution never loads cuDNN."""
    return importlib.import_module("mirrored.backends.cuda.cudnn")


@per_process
def cufft() -> Any:
    """Our cuFFT module, or None if cuFFT is not installed."""
    try:
        return importlib.import_module("mirrored.backends.cuda.cufft")
    except (ImportError, RuntimeError):
        return None


_ATTENTION = ("attention", "attention_grad")
_LIBRARIES = {"matmul": cublas, **dict.fromkeys(("conv", "conv_input_grad", "conv_filter_grad", *_ATTENTION), cudnn)}


@dataclass
class _Findings:
    """The library kernels that this process has chosen, and the fallbacks that it has warned of."""

    # By context, settings and problem, least recently used first. None where the library has no kernel.
    kernels: OrderedDict[Hashable, tuning.LibraryKernel | None] = field(default_factory=OrderedDict)
    warned_of: set[Hashable] = field(default_factory=set)


findings = per_process(_Findings)


def has_kernel(node: Node) -> bool:
    """Whether a library runs this node, or else a plain kernel of ours. For attention, our own kernels decide."""
    if node.op.name == "dft":
        return cufft() is not None
    return node.op.name in _LIBRARIES and node.op.name not in _ATTENTION


def goes_to_library(instruction: Instruction, device: Device) -> bool:
    """Whether cuBLASLt or cuDNN is asked for this instruction's kernel."""
    if instruction.op in _ATTENTION:
        return _fits_cudnn(instruction, device) and _cudnn_wins(instruction, device)
    return instruction.op in _LIBRARIES and not targeted.beats_library(instruction, device.capability)


def _fits_cudnn(attention: Instruction, device: Device) -> bool:
    q, k, v = attention.inputs[:3]
    is_plain = attention.attrs.keys() == {"scale", "causal"} and q.itemsize == 2 and q.shape[2] == k.shape[2]
    sizes_fit = all(x.shape[3] % 8 == 0 and x.shape[3] <= 128 for x in (q, v))
    lengths_fit = k.shape[1] > 1 and (q.shape[1] == k.shape[1] or not attention.attrs["causal"])
    return is_plain and sizes_fit and lengths_fit and device.capability >= (8, 0)


def _cudnn_wins(attention: Instruction, device: Device) -> bool:
    """Whether cuDNN's attention beats ours. Only the shapes decide, so that a rerun makes the same choice."""
    if device.capability >= (10, 0):  # ours lack these cards' newest instructions
        return cudnn().version() >= support.CUDNN_WITH_REPEATABLE_BLACKWELL_ATTENTION
    # Its deterministic gradient is slower, and so is its forward pass on small heads. Each length also needs a plan.
    q, k = attention.inputs[:2]
    has_large_heads = q.shape[3] > (64 if attention.attrs["causal"] else 32)
    return attention.op == "attention" and has_large_heads and q.shape[1] % 128 == k.shape[1] % 128 == 0


def library_call(
    instruction: Instruction, address: Address, stream: driver.Stream, settings: Settings, must_match: bool
) -> LibraryCall | None:
    """The library call for an instruction, or None if a kernel of ours has to run it.

    Choosing runs candidates on `stream`, on the real buffers.

    `must_match` says that other replicas compute the same, and must get the same bits.
    """
    if instruction.op == "dft":  # there is nothing to choose
        return cufft().transform(instruction, address, stream.context)
    if not goes_to_library(instruction, stream.context.device):
        return None
    addresses = list(map(address, (*instruction.inputs, *instruction.outputs)))
    with driver.exclusive, stream.context:
        kernel = _kept_or_chosen(instruction, addresses, stream, settings, must_match)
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
                settings.may_time,
            )
            if choice.is_fallback:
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


def _warn_of_fallback(device: Device, op: str, reason: str) -> None:
    library, family = _LIBRARIES[op](), op.partition("_")[0]
    what, instead = {
        "matmul": ("a matrix product", "a much slower kernel of mirrored's"),
        "conv": ("a convolution", "a much slower kernel of mirrored's"),
        "attention": ("attention", "a somewhat slower kernel of mirrored's"),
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
