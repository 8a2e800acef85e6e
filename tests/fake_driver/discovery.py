"""The libraries through which cards are found."""

import os
import uuid
from types import SimpleNamespace

from tests.fake_driver.machine import uuid_of


class Libcuda:
    """The few C functions that discovery calls."""

    def __init__(self, machine):
        def answering(function):
            return lambda pointer, *arguments: setattr(pointer.contents, "value", function(*arguments))

        self.cuInit = lambda flags: 0 if machine.visible else 100
        self.cuDriverGetVersion = answering(lambda: machine.version)
        self.cuDeviceGetCount = answering(lambda: len(machine.visible))
        self.cuDeviceGet = answering(lambda index: machine.visible[index])
        self.cuDeviceGetAttribute = answering(machine.attribute)
        self.cuDeviceCanAccessPeer = answering(machine.can_reach)
        self.cuDeviceTotalMem_v2 = answering(lambda card: machine.traits(card).memory_total)
        self.cuDeviceGetName = lambda name, size, card: setattr(name, "value", machine.traits(card).model.encode())
        self.cuDeviceGetUuid_v2 = lambda out, card: setattr(out, "raw", uuid.UUID(uuid_of(card)[4:]).bytes)
        self.cuDevicePrimaryCtxGetState = lambda card, _, on: setattr(on.contents, "value", card in machine.contexts)


class Nvml:
    NVMLError = LookupError

    def __init__(self, machine):
        def free(card):
            return machine.traits(card).memory_total - machine.bytes_on(card)

        def programs(card):
            return [*machine.programs.get(card, ()), *[os.getpid()] * (card in machine.contexts)]

        self.nvmlDeviceGetHandleByUUID = {uuid_of(card): card for card in range(machine.count)}.__getitem__
        self.nvmlDeviceGetMemoryInfo = lambda card: SimpleNamespace(free=free(card))
        self.nvmlDeviceGetComputeRunningProcesses = lambda card: [SimpleNamespace(pid=p) for p in programs(card)]
        self.nvmlDeviceGetGraphicsRunningProcesses = lambda card: [
            SimpleNamespace(pid=pid) for pid in machine.displays.get(card, ())
        ]
        self.nvmlDeviceGetMaxPcieLinkGeneration = lambda card: 3
        self.nvmlDeviceOnSameBoard = lambda a, b: machine.level(a, b) == 0
        self.nvmlDeviceGetTopologyCommonAncestor = machine.level
        self.nvmlDeviceGetP2PStatus = lambda a, b, kind: int(kind == 2 and not {(a, b), (b, a)} & machine.nvlinks)
