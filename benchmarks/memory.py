"""How much device memory a contender holds while it trains. The two meters leave out CUDA's own context."""

import os
import weakref
from collections.abc import Callable


def process_megabytes() -> int | None:
    """What the driver says that this process holds, its context included. None with no card, or if it does not say."""
    try:
        import pynvml
    except ImportError:
        return None
    try:
        pynvml.nvmlInit()
        processes = pynvml.nvmlDeviceGetComputeRunningProcesses(pynvml.nvmlDeviceGetHandleByIndex(0))
    except pynvml.NVMLError:
        return None
    return next((p.usedGpuMemory >> 20 for p in processes if p.pid == os.getpid() and p.usedGpuMemory), None)


def torch_meter() -> Callable[[], int]:
    """What its allocator must keep. Emptying the cache first leaves out the trials of cuDNN's benchmark."""
    import torch

    def held() -> int:
        torch.cuda.empty_cache()
        return torch.cuda.memory_reserved()

    return held


def mirrored_meter() -> Callable[[], int]:
    """The peak of all its allocations since the last reading, the data included."""
    from mirrored.backends.cuda.driver import DeviceMemory

    live, peak, allocate = {}, [0], DeviceMemory.__init__

    def counting(memory, *args, **kwargs) -> None:
        allocate(memory, *args, **kwargs)
        live[id(memory)] = memory.nbytes
        weakref.finalize(memory, live.pop, id(memory))
        peak[0] = max(peak[0], sum(live.values()))

    def read() -> int:
        reading, peak[0] = peak[0], sum(live.values())
        return reading

    DeviceMemory.__init__ = counting
    return read
