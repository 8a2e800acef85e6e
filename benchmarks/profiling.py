"""The kernels that a function runs on the GPU, whichever library launches them. PyTorch lends its profiler."""

from collections import Counter
from collections.abc import Callable


def device_events(run: Callable[[], object]) -> list:
    """Kernels and copies, in the order in which they start. With no GPU there are none."""
    import torch.profiler

    if not torch.cuda.is_available():
        return []
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        run()
    events = [event for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    return sorted(events, key=lambda event: event.time_range.start)


def kernel_table(run: Callable[[], object], steps: int) -> list[tuple[str, float, float]]:
    """The name, the launches a step and the milliseconds a step of each kernel, the longest first."""
    launches, times = Counter(), Counter()
    for event in device_events(run):
        launches[event.name[:90]] += 1 / steps
        times[event.name[:90]] += event.device_time / steps / 1e3
    return [(name, round(launches[name], 1), round(ms, 3)) for name, ms in times.most_common()]
