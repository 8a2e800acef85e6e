"""Launches of `kernels/spot_check.cu`, which computes a sample of a library call's results again."""

import math
import struct
from collections.abc import Iterator
from typing import NamedTuple

from mirrored.backends.cuda.launches import Address, KernelLaunch, blocks_for, linear_launch, pack, source_of
from mirrored.compiler.program import Buffer, Instruction

_TYPES = ("float16", "bfloat16", "float32", "float64")
_LOOPS = 7  # the batch, groups, channels in and out, and three of a window
_FILLING_BLOCKS = 2048
_TERMS = 1 << 24  # in all the samples together, unless that would leave too few
_FEWEST_SAMPLES, _MOST_SAMPLES = 128, 2048
_ATTENTION_SAMPLES = 256
_ATTENTION_TENSORS = 9


def source() -> str:
    return source_of("elementwise.cuh", "reduce.cuh", "spot_check.cu", LOOPS=_LOOPS)


def fills(instruction: Instruction, address: Address) -> Iterator[KernelLaunch]:
    """The launches that fill the buffers with random values. Results too, so no earlier right answer is left there."""
    for seed, (buffer, _) in enumerate(instruction.accesses()):
        size = (buffer.span()[1] - buffer.offset) // buffer.itemsize
        fields = pack(*_array(buffer, address), size, seed, _halvings(instruction))
        yield _launch("fill_randomly", min(blocks_for(size), _FILLING_BLOCKS), fields)


def comparison(instruction: Instruction, address: Address, flag: int) -> KernelLaunch:
    """The launch that recomputes a sample of the results, and sets the int32 at `flag` if one is wrong."""
    check = _attention if instruction.op.startswith("attention") else _contraction
    return check(instruction, address, flag)


def _launch(name: str, blocks: int, args: bytes) -> KernelLaunch:
    return linear_launch(source(), name, blocks, args)


def _array(buffer: Buffer, address: Address) -> tuple[int, int]:
    return address(buffer), _TYPES.index(buffer.dtype)


def _halvings(instruction: Instruction) -> int:
    """How often to halve the random values, so that attention's scores are about 1 at most."""
    spread = abs(instruction.attrs.get("scale", 0)) * math.sqrt(instruction.inputs[0].shape[-1])
    return math.ceil(math.log2(max(spread, 1)) / 2)


def _attention(instruction: Instruction, address: Address, flag: int) -> KernelLaunch:
    (q, k, v), buffers = instruction.inputs[:3], (*instruction.inputs, *instruction.outputs)
    batch, queries, heads, key_size = q.shape
    args = pack(flag, batch, heads, queries, k.shape[1], key_size, v.shape[3], instruction.attrs["causal"])
    args += struct.pack("<d", instruction.attrs["scale"])
    for buffer in buffers:
        axes = (0, 2, 1) if buffer.dtype == "float32" else (0, 1, 2)  # the softmax's statistics have the heads first
        args += pack(*_array(buffer, address), *(buffer.strides[axis] for axis in axes))
    args += pack(0, 0, 0, 0, 0) * (_ATTENTION_TENSORS - len(buffers))
    return _launch(f"check_{instruction.op}", _ATTENTION_SAMPLES, args)


class _Loop(NamedTuple):
    """One loop of a contraction. `Loop` in the kernel explains the fields."""

    kept: int = 1
    summed: int = 1
    i_step: int = 1
    j_step: int = 1
    offset: int = 0
    divisor: int = 1
    limit: int = 1 << 62
    left: int = 0
    right_i: int = 0
    right_j: int = 0
    result: int = 0
    bias: int = 0


def _contraction(instruction: Instruction, address: Address, flag: int) -> KernelLaunch:
    (left, right, *bias), (result,) = instruction.inputs, instruction.outputs
    loops = [*_matmul_loops(instruction)] if instruction.op == "matmul" else [*_conv_loops(instruction)]
    arrays = *_array(left, address), *_array(right, address), *(_array(bias[0], address) if bias else (0, 0))
    args = pack(flag, *arrays, *_array(result, address), instruction.attrs.get("relu", False), len(loops))
    args += b"".join(pack(*loop) for loop in loops + [_Loop()] * (_LOOPS - len(loops)))
    samples = _TERMS // math.prod(loop.summed for loop in loops)
    return _launch("check_contraction", min(max(samples, _FEWEST_SAMPLES), _MOST_SAMPLES), args)


def _matmul_loops(instruction: Instruction) -> Iterator[_Loop]:
    a, (y,), (flip_a, flip_b) = instruction.inputs[0], instruction.outputs, instruction.attrs["flip"]
    (rows, columns), inner = y.shape[-2:], a.shape[-2 if flip_a else -1]
    yield _Loop(summed=inner, left=rows if flip_a else 1, right_j=1 if flip_b else columns)
    yield _Loop(columns, right_i=inner if flip_b else 1, result=1, bias=1)
    yield _Loop(rows, left=1 if flip_a else inner, result=columns)
    yield _Loop(math.prod(y.shape[:-2]), left=rows * inner, right_i=inner * columns, result=rows * columns)


def _conv_loops(instruction: Instruction) -> Iterator[_Loop]:
    """The same three tensors meet in each direction: the image `x`, the filters `w` and the forward result `y`."""
    op, buffers, groups = instruction.op, (*instruction.inputs, *instruction.outputs), instruction.attrs["groups"]
    roles = {"conv": "xwy", "conv_input_grad": "ywx", "conv_filter_grad": "xyw"}[op]
    x, w, y = (buffers[roles.index(role)] for role in "xwy")
    ins, outs = w.shape[-1], w.shape[0] // groups

    def plain(size: int, **strides: int) -> _Loop:
        left, right, result = (strides.get(role, 0) for role in roles)
        if roles[2] in strides:
            return _Loop(size, left=left, right_i=right, result=result)
        return _Loop(summed=size, left=left, right_j=right)

    yield plain(ins, x=x.strides[-1], w=w.strides[-1])
    yield plain(outs, w=w.strides[0], y=y.strides[-1])
    yield from _window_loops(instruction)
    yield plain(groups, x=ins * x.strides[-1], w=outs * w.strides[0], y=outs * y.strides[-1])
    yield plain(x.shape[0], x=x.strides[0], y=y.strides[0])


def _window_loops(instruction: Instruction) -> Iterator[_Loop]:
    (left, right), (result,), window = instruction.inputs, instruction.outputs, instruction.attrs["window"]
    slides = zip(window.strides, window.dilation, window.before, strict=True)
    for axis, (stride, dilation, before) in enumerate(slides, start=1):
        steps = {
            "conv": (stride, dilation, -before, 1),
            "conv_input_grad": (1, -dilation, before, stride),
            "conv_filter_grad": (dilation, stride, -before, 1),
        }[instruction.op]
        strides = left.strides[axis], 0, right.strides[axis], result.strides[axis]
        yield _Loop(result.shape[axis], right.shape[axis], *steps, left.shape[axis], *strides)
