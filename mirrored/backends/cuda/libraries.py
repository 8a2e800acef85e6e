"""Which instructions go to cuBLASLt and cuDNN, and the plans that are kept for them."""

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
from mirrored.graph.tensor import Node
from mirrored.version import __version__

_CONVOLUTIONS = ("conv", "conv_input_grad", "conv_filter_grad")
_MODULES = {"matmul": "cublas", **dict.fromkeys((*_CONVOLUTIONS, "attention", "attention_grad"), "cudnn")}
_MOST_PLANS = 2048

_plans: OrderedDict[tuple[driver.Card, Settings, str], tuning.Plan | None] = OrderedDict()


def has_kernel(device: Device, node: Node) -> bool:
    """Whether a library can run this node on this card."""
    fits = _CONDITIONS.get(node.op.name)
    return node.op.name in _MODULES and (fits is None or fits(device, node))


def _fits_fused_attention(device: Device, node: Node) -> bool:
    q, k, v = node.inputs[:3]
    sizes_fit = all(x.shape[3] % 8 == 0 and x.shape[3] <= 128 for x in (q, v))
    lengths_fit = min(q.shape[1], k.shape[1]) > 1 and (q.shape[1] == k.shape[1] or not node.attrs["causal"])
    # From compute capability 10 on, the backward pass is deterministic only in recent versions.
    known = device.capability >= (8, 0) and (device.capability < (10, 0) or _module("cudnn").version() >= 91800)
    return sizes_fit and lengths_fit and known


_CONDITIONS = dict.fromkeys(("attention", "attention_grad"), _fits_fused_attention)


def library_call(
    instruction: Instruction, address: Address, stream: driver.Stream, settings: Settings
) -> LibraryCall | None:
    """None if a kernel of ours has to do it. Choosing runs candidates on `stream`, on the real buffers."""
    if instruction.op not in _MODULES:
        return None
    library, card, buffers = _module(_MODULES[instruction.op]), stream.card, (*instruction.inputs, *instruction.outputs)
    tf32 = settings.tf32 and card.device.capability >= (8, 0)
    operands = [(buffer.shape, buffer.strides, buffer.dtype) for buffer in buffers]
    problem = f"{__version__} {library.version()} {instruction.op} {operands} {instruction.attrs} {tf32}"
    addresses = list(map(address, buffers))
    with driver.exclusive, card:
        if (card, settings, problem) not in _plans:
            options = library.options(card, instruction, tf32)
            _plans[card, settings, problem] = tuning.choose(problem, options, addresses, stream, settings.autotune)
        _plans.move_to_end((card, settings, problem))
        plan = _plans[card, settings, problem]
        if len(_plans) > _MOST_PLANS:
            _plans.popitem(last=False)
    if plan is None and instruction.op not in _CONVOLUTIONS:
        raise RuntimeError(f"{card.device.model} has no deterministic kernel for {instruction.op} on {operands}.")
    return None if plan is None else LibraryCall(partial(plan.run, addresses), plan.scratch_bytes)


def _module(name: str) -> Any:
    """Imported on first use: a model with no convolution never loads cuDNN."""
    return importlib.import_module(f"mirrored.backends.cuda.{name}")
