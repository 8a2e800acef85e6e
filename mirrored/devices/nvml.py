"""Queries to NVML, NVIDIA's management library. They need no context, and give a default if NVML cannot answer."""

from collections.abc import Callable
from typing import Any

from mirrored.devices.device import Device
from mirrored.devices.state import per_process

LINKS = ("none", "PCIe", "NVLink")  # worst first
_READ, _NVLINK = 0, 2  # nvmlGpuP2PCapsIndex_t
# By nvmlGpuTopologyLevel_t: one board, one or several switches, one or several host bridges, the whole system.
_PATHS = {
    0: "same board",
    10: "PCIe switch",
    20: "PCIe switch",
    30: "host bridge",
    40: "host bridge",
    50: "across sockets",
}


@per_process
def bindings() -> Any:
    try:
        import pynvml
    except ImportError:
        return None
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return None
    return pynvml


def _ask(question: Callable[..., Any], *gpus: Device) -> Any:
    """Return `question(library, *handles)`, or None if it fails. Cards go by UUID, as NVML numbers them differently."""
    if (library := bindings()) is None:
        return None
    try:
        return question(library, *(library.nvmlDeviceGetHandleByUUID(gpu.uuid) for gpu in gpus))
    except library.NVMLError:
        return None


def memory_free(gpu: Device) -> int | None:
    return _ask(lambda library, card: int(library.nvmlDeviceGetMemoryInfo(card).free), gpu)


def computing_processes(gpu: Device) -> list[int]:
    """The ids of the processes that compute on the card. Graphics clients, such as a display, are left out."""
    return _ask(lambda library, card: [p.pid for p in library.nvmlDeviceGetComputeRunningProcesses(card)], gpu) or []


def pcie_generation(gpu: Device) -> int | None:
    """The highest PCIe generation that both the card and its slot have. An idle card drops to a lower one."""
    return _ask(lambda library, card: int(library.nvmlDeviceGetMaxPcieLinkGeneration(card)), gpu)


def link(first: Device, second: Device) -> str:
    """How two cards can reach each other's memory, as far as is known: one of LINKS."""

    def has(capability: int) -> bool:
        return _ask(lambda library, a, b: library.nvmlDeviceGetP2PStatus(a, b, capability), first, second) == 0

    return "NVLink" if has(_NVLINK) else "PCIe" if has(_READ) else "none"


def pcie_path(first: Device, second: Device) -> str:
    """What lies between two cards on the bus, or just "PCIe" if that is not known."""
    if _ask(lambda library, a, b: library.nvmlDeviceOnSameBoard(a, b), first, second):
        return "same board"
    level = _ask(lambda library, a, b: library.nvmlDeviceGetTopologyCommonAncestor(a, b), first, second)
    return _PATHS.get(level, "PCIe")
