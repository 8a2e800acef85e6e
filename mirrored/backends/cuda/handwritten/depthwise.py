"""Launches of depthwise convolutions."""

import math
from collections.abc import Iterator

from mirrored.backends.cuda.handwritten import strips
from mirrored.backends.cuda.handwritten.parts import part_bytes, sum_of_parts
from mirrored.backends.cuda.launches import (
    BUSY_BLOCKS,
    THREADS,
    Address,
    KernelLaunch,
    blocks_for,
    pack,
    power_of_two,
    source_of,
    window_fields,
)
from mirrored.compiler.program import Instruction

# These three bound a thread's registers.
_MOST_CHANNELS = 4
_MOST_PIXELS = 8
_MOST_TAPS = 9
_LEAST_TILES_A_PART = 4  # or writing the parts would cost as much as reading the images


def depthwise(instruction: Instruction, address: Address) -> Iterator[KernelLaunch]:
    """The launches for a depthwise convolution, or for either of its gradients."""
    launch = strips.launch(instruction, address) or _with_any_window(instruction, address)
    yield launch
    if launch.scratch_bytes:
        yield sum_of_parts(launch.scratch_bytes, instruction.outputs[0], address)


def _with_any_window(instruction: Instruction, address: Address) -> KernelLaunch:
    """The launch of the general kernel, for windows that `strips.py` cannot take."""
    (first, second), (result,), window = instruction.inputs, instruction.outputs, instruction.attrs["window"]
    batch, channels = first.shape[0], first.shape[3]
    size, stride, dilation = window.size[1], window.strides[1], window.dilation[1]
    gcds = list(map(math.gcd, window.strides, window.dilation))
    if instruction.op == "depthwise_input_grad":  # pixels that are this far apart are under the same cells
        (height, width), spacing, shift = window.image, math.lcm(stride, dilation), 1
        taps = min(blocks_for(size, stride // gcds[1]), _MOST_TAPS)
    else:
        (height, width), spacing, shift, taps = window.result, dilation, stride, min(size, _MOST_TAPS)
    spacing = min(spacing, width)
    tile = min(power_of_two(blocks_for(width, spacing)), max(1, _MOST_PIXELS // shift))
    tiles, vector = (
        blocks_for(width, spacing * tile) * spacing,
        math.gcd(channels, 16 // first.itemsize, _MOST_CHANNELS),
    )
    form = {"T": first.dtype, "V": vector, "TILE": tile, "TAPS": taps, "SHIFT": shift}
    source = source_of("window.cuh", "depthwise.cu", **form)

    def launch(name: str, threads: int, parts: int = 0) -> KernelLaunch:
        fields = [*map(address, (first, second, result)), batch, channels, spacing, tiles, parts, *gcds]
        args, grid = pack(*fields, *window_fields(window)), (blocks_for(threads), 1)
        return KernelLaunch(source, name, grid, (THREADS, 1), args, parts * part_bytes(result))

    if instruction.op != "depthwise_filter_grad":
        return launch(instruction.op, batch * tiles * height * channels // vector)
    threads_a_part = window.size[0] * blocks_for(size, taps) * channels // vector
    parts = max(1, min(BUSY_BLOCKS * THREADS // threads_a_part, batch * tiles * height // _LEAST_TILES_A_PART))
    return launch("depthwise_filter_parts", parts * threads_a_part, parts)
