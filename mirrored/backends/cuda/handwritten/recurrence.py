"""Launches of `kernels/recurrence.cu` and `recurrence_grad.cu`, and which recurrences fit on a card's chip."""

from collections.abc import Iterator
from typing import NamedTuple

from mirrored.backends.cuda.launches import (
    THREAD_REGISTERS,
    Address,
    KernelLaunch,
    Target,
    blocks_for,
    most_shared_bytes,
    pack,
    power_of_two,
    source_of,
)
from mirrored.compiler.program import Instruction
from mirrored.graph import dtypes
from mirrored.graph.cells import Cell
from mirrored.graph.recurrence import by_role, result_roles
from mirrored.graph.tensor import Node

_ROWS = 8  # of the batch, to a cluster
_MOST_BLOCKS = 8  # in a cluster. Every card that has clusters, and every slice of one, can run so many together.
_LEAST_UNITS = 32  # to a block, which then has a warp for each of a processor's tensor cores
_MOST_UNITS_ALONE = 64  # up to this, one block alone is quicker than a cluster's messages
_WORKING_REGISTERS = 76  # what a thread needs besides the weights
_OLDEST = {"float16": (7, 5), "bfloat16": (8, 0), "float32": (8, 0)}
_OPTIONAL = ("bias", "mask", "sums", "cs", "dy", "du")
# The kernels' operands, and then their results.
_FIELDS = {
    "recurrence": ("x weights bias h c mask", "ys h c sums cs"),
    "recurrence_grad": ("sums weights cs hs dy dh dc mask", "dx du dh dc"),
}


class _Form(NamedTuple):
    """How the recurrent weights are spread over a cluster's blocks and threads, in fragments of 16 bytes."""

    cluster: int  # blocks
    own: int  # units in a block
    fragments: int  # for a thread
    held: int  # of those, in registers
    shared_bytes: int


def _form(cell: Cell, units: int, dtype: str, capability: tuple[int, int]) -> _Form | None:
    """The form for these weights, or None if they do not fit on the chip.

    It does not depend on the batch size, so a row gives the same bits on any number of replicas.
    """
    if dtype not in _OLDEST or capability < _OLDEST[dtype]:
        return None
    is_alone = capability < (9, 0) or units <= _MOST_UNITS_ALONE
    cluster, unit = (1, 32) if is_alone else (min(power_of_two(blocks_for(units, _LEAST_UNITS)), _MOST_BLOCKS), 16)
    own, itemsize = blocks_for(units, cluster * unit) * unit, dtypes.ITEMSIZE[dtype]
    registers = min(512 // blocks_for(own, 32) // 8 * 8, THREAD_REGISTERS)
    fragments = cell.gates * cluster * own * itemsize // 64
    held = min(fragments, (registers - _WORKING_REGISTERS) // 4)
    # Forwards and backwards: the products on their way to a block's threads, and the vectors that it multiplies.
    buffers = max(
        2 * terms * (32 * own + 128) + 2 * _ROWS * (length * itemsize + 32) + 16
        for terms, length in ((cell.gates, cluster * own), (max(cluster, 2), cell.gates * own))
    )
    shared_bytes = (fragments - held) * 16 * 4 * own + buffers
    fits = held > 0 and shared_bytes <= most_shared_bytes(capability)
    return _Form(cluster, own, fragments, held, shared_bytes) if fits else None


def has_kernel(node: Node, capability: tuple[int, int]) -> bool:
    weights = node.inputs[1]
    return node.inputs[0].size > 0 and _form(node.attrs["cell"], len(weights), weights.dtype, capability) is not None


def recurrence(instruction: Instruction, address: Address, target: Target) -> Iterator[KernelLaunch]:
    """The launch for one recurrence or a pair, or for their gradients."""
    cell, (sequence, weights, *_) = instruction.attrs["cell"], instruction.inputs
    (length, batch, _), units, dtype = sequence.shape, weights.shape[0], weights.dtype
    form = _form(cell, units, dtype, target.capability)
    assert form
    operands = by_role(instruction.inputs, instruction.attrs["roles"])
    results = by_role(instruction.outputs, result_roles(**instruction.attrs))
    source = source_of(
        *("elementwise.cuh", "mma.cuh", "cluster.cuh", "resident.cuh", "cells.cuh", "recurrence.cuh"),
        f"{instruction.op}.cu",
        **{"T": dtype, "TF32": int(target.tf32 and dtype == "float32"), "UNITS": units, "BLOCK": 4 * form.own},
        **{"CELL": type(cell).__name__, "ACTIVATION": cell.activation.title()},
        **{name.upper(): value for name, value in form._asdict().items()},
        **{f"HAS_{role.upper()}": int(role in operands[0] | results[0]) for role in _OPTIONAL},
    )
    fields = [
        address(buffers[n][role]) if role in buffers[n] else 0
        for n in (0, -1)
        for buffers, roles in zip((operands, results), _FIELDS[instruction.op], strict=True)
        for role in roles.split()
    ]
    grid, args = (blocks_for(batch, _ROWS) * form.cluster, len(operands)), pack(length, batch, *fields)
    yield KernelLaunch(source, instruction.op, grid, (4 * form.own, 1), args, shared_bytes=form.shared_bytes)
