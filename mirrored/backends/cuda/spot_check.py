"""Trying a library's kernel on random operands, since some give wrong results and report success."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np

from mirrored.backends.cuda import nvrtc, spot_check_launches
from mirrored.backends.cuda.driver import Context, DeviceMemory, PinnedMemory, Stream
from mirrored.backends.cuda.launches import KernelLaunch
from mirrored.backends.cuda.tuning import LibraryKernel
from mirrored.compiler.program import ALIGNMENT, Buffer, Instruction, aligned
from mirrored.devices.memory import budget_of, caches
from mirrored.devices.state import per_process

_MOST_KEPT_BYTES = 40 << 20


@per_process
def _binaries() -> dict[tuple[int, int], Future[bytes]]:
    return {}


def start_compiling(capability: tuple[int, int]) -> Future[bytes]:
    """Compile the checking kernels on another thread, since the first check would wait a second for them."""
    if capability not in _binaries():
        thread, source = ThreadPoolExecutor(1), spot_check_launches.source()
        _binaries()[capability] = thread.submit(lambda: nvrtc.compile_all([source], capability)[source])
        thread.shutdown(wait=False)
    return _binaries()[capability]


def agrees(instruction: Instruction, addresses: Sequence[int], stream: Stream, kernel: LibraryKernel) -> bool | None:
    """Whether a sample of the kernel's results is right, or None if there is no room to find out.

    Temporaries hold nothing between steps, so they are overwritten. Other memory stands in for weights and inputs.
    The caller holds `driver.exclusive`.
    """
    context, places = stream.context, dict(zip((*instruction.inputs, *instruction.outputs), addresses, strict=True))
    offsets, nbytes = _stand_ins(places, start=kernel.scratch_bytes)
    if (memory := _memory(context, nbytes)) is None:
        return None
    flag = _cleared_flag(context)
    places |= {buffer: memory.address + offset for buffer, offset in offsets.items()}
    for fill in spot_check_launches.fills(instruction, places.__getitem__):
        _launch(stream, fill)
    kernel.run(
        [places[each] for each in (*instruction.inputs, *instruction.outputs)], int(stream.handle), memory.address
    )
    _launch(stream, spot_check_launches.comparison(instruction, places.__getitem__, flag.address))
    stream.synchronize()
    return not np.any(flag.bytes)


@contextmanager
def sharing_memory() -> Iterator[None]:
    """A block whose checks reuse each other's memory, which it frees at its end. Every check must be in one."""
    try:
        yield
    finally:
        caches().pop(DeviceMemory, None)


def _memory(context: Context, nbytes: int) -> DeviceMemory | None:
    """A block of at least `nbytes`, if there is room. A small one is kept, as allocating takes as long as a check."""
    kept = caches().setdefault(DeviceMemory, {})
    if context in kept and kept[context].nbytes >= nbytes:
        return kept[context]
    kept.pop(context, None)
    if nbytes > budget_of(context.device).room():
        return None
    memory = DeviceMemory(context, nbytes)
    if nbytes <= _MOST_KEPT_BYTES:
        kept[context] = memory
    return memory


def _cleared_flag(context: Context) -> PinnedMemory:
    """Where the context's checks report. It is cached, since pinning memory takes longer than a check."""
    flags = caches().setdefault(PinnedMemory, {})
    flag = flags[context] = flags.get(context) or PinnedMemory(context, 4)
    flag.bytes[:] = 0
    return flag


def _stand_ins(places: dict[Buffer, int], start: int) -> tuple[dict[Buffer, int], int]:
    """An offset for each buffer that must be left alone, aligned as the buffer is, and where the last one ends."""
    offsets, end = {}, start
    for buffer, address in places.items():
        if buffer.slot.kind != "temporary":
            offsets[buffer] = aligned(end) + address % ALIGNMENT
            end = offsets[buffer] + buffer.span()[1] - buffer.offset
    return offsets, end


def _launch(stream: Stream, launch: KernelLaunch) -> None:
    context, source = stream.context, launch.source
    if not context.has_module(source):
        context.load_module(source, start_compiling(context.device.capability).result())
    stream.launch(context.kernel(source, launch.name), launch.grid, launch.block, launch.args, 0)
