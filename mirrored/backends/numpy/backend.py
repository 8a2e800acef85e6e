"""Runs a program as it stands, with its arenas, offsets and copies, one instruction after another."""

import time
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from mirrored.backends import spans
from mirrored.backends.base import Backend, Block, Blocks, Rows, Transfer, Workspace
from mirrored.backends.branching import BranchingProgram
from mirrored.backends.host_rows import copy_rows
from mirrored.backends.numpy.fused_kernels import bind_fused
from mirrored.backends.numpy.worker_calls import worker_calls
from mirrored.compiler.program import Buffer, Instruction, Program
from mirrored.compiler.sparse_rows import as_if_dense
from mirrored.config import Settings
from mirrored.devices.memory import budget_of
from mirrored.graph import dtypes
from mirrored.graph.matmul import evaluate_matmul
from mirrored.graph.tensor import Array, Node, Shape


class NumpyBackend(Backend):
    """Replicas on the CPU. A block is a NumPy array of bytes."""

    def has_kernel(self, node: Node) -> bool:
        return node.op.evaluate is not None

    def room_for_data(self) -> int:
        return 0  # the data are in this memory already

    def bytes_to_feed(self, batch_bytes: int) -> int:
        return 0

    def allocate(self, replica: int, nbytes: int) -> Block:
        return np.empty(nbytes, np.uint8)

    def allocate_for_program(self, replica: int, nbytes: int) -> Block:
        return budget_of(self.devices[replica]).allocate(nbytes, partial(self.allocate, replica, nbytes))

    def allocate_on_host(self, replica: int, nbytes: int) -> Block:
        return self.allocate(replica, nbytes)

    def view(self, replica: int, block: Block, shape: Shape, dtype: str) -> Array:
        return _dense(block, shape, dtype)

    def load(self, program: Program, blocks: Blocks, workspace: Workspace, settings: Settings) -> Callable[[], None]:
        if program.basic_blocks:
            load_part = partial(self.load, workspace=workspace, settings=settings)
            return BranchingProgram(program, blocks, workspace, load_part).run
        if self.group.size > 1:
            calls = worker_calls(program, blocks, self.group.transport, bind)
        else:
            calls = [bind(instruction, program, blocks) for instruction in program.instructions]

        def run() -> None:
            with np.errstate(all="ignore"):
                if (runs := spans.recorder.get()) is None:
                    for call in calls:
                        call()
                else:
                    runs.append(spans.Run(program, self.devices, _run_timed(calls)))

        return run

    def _run_now(self, program: Program, blocks: Blocks) -> None:
        with np.errstate(all="ignore"):
            for instruction in program.instructions:
                bind(instruction, program, blocks)()

    def write(self, replica: int, block: Block, array: Array) -> None:
        _dense(block, array.shape, array.dtype.name)[...] = array

    def download(self, replica: int, block: Block, out: Array) -> None:
        out[...] = _dense(block, out.shape, out.dtype.name)

    def upload(self, array: Array, rows: Rows, dtype: str, targets: Sequence[Block], start: int) -> Callable[[], None]:
        for target in targets:
            copy_rows(_dense(target, (start + len(rows), *array.shape[1:]), dtype)[start:], array, rows)
        return lambda: None

    def gather(self, replica: int, transfers: Sequence[Transfer], rows: range, index: Block | None) -> None:
        picked = rows if index is None else _dense(index, (rows.stop,), "int64")[rows.start :]
        for source, target, row_bytes in transfers:
            if row_bytes:
                table = _dense(source, (source.nbytes // row_bytes, row_bytes), "uint8")
                copy_rows(_dense(target, (len(rows), row_bytes), "uint8"), table, picked)

    def mark(self) -> Callable[[], None]:
        return self.synchronize

    def synchronize(self) -> None:
        """There is nothing to wait for, since every call is synchronous."""


def bind(instruction: Instruction, program: Program, blocks: Blocks) -> Callable[[], object]:
    """A function that carries out one instruction."""

    def view(buffer: Buffer) -> Array:
        dtype = dtypes.to_numpy(buffer.dtype)
        if not buffer.size:
            return np.empty(buffer.shape, dtype)
        home, offset = program.locate(buffer)
        strides = [stride * buffer.itemsize for stride in buffer.strides]
        return np.ndarray(buffer.shape, dtype, blocks[buffer.replica, home], offset + buffer.offset, strides)

    inputs, outputs = list(map(view, instruction.inputs)), list(map(view, instruction.outputs))
    if instruction.op == "copy":
        return partial(np.copyto, outputs[0], inputs[0])
    if instruction.op == "fused":
        return bind_fused(inputs, outputs, **instruction.attrs)
    if instruction.op == "sparse_fused":
        return partial(_run_sparse_fused, as_if_dense(instruction), view)
    if instruction.op == "matmul" and instruction.inputs[0].dtype not in dtypes.HALF_PRECISION:
        return partial(evaluate_matmul, *inputs, out=outputs[0], **instruction.attrs)
    return partial(_run_primitive, instruction, inputs, outputs)


def _run_sparse_fused(fused: Instruction, view: Callable[[Buffer], Array]) -> None:
    """Run a "sparse_fused" on dense copies. Only GPU programs have these, so this is just a test reference."""
    attrs = dict(fused.attrs)
    tables = {x: view(rows)[view(row_map)] for x, (rows, row_map) in attrs.pop("tables").items()}
    operands = [tables[x].ravel()[: x.size].reshape(x.shape) if x in tables else view(x) for x in fused.inputs]
    bind_fused(operands, list(map(view, fused.outputs)), **attrs)()


def _run_timed(calls: Sequence[Callable[[], object]]) -> list[spans.Span]:
    times = [time.perf_counter()]
    for call in calls:
        call()
        times.append(time.perf_counter())
    return [spans.Span((n,), times[n] - times[0], times[n + 1] - times[0]) for n in range(len(calls))]


def _run_primitive(instruction: Instruction, inputs: list[Array], outputs: list[Array]) -> None:
    results = instruction.primitive.run(inputs, [b.dtype for b in instruction.outputs], instruction.attrs)
    for output, result in zip(outputs, results, strict=True):
        output[...] = result


def _dense(block: Block, shape: Shape, dtype: str) -> Array:
    return np.ndarray(shape, dtypes.to_numpy(dtype), block)
