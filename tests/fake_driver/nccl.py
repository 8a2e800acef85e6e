"""NCCL for the cards of one process. A group's calls take effect as it ends, if all ranks have made the same one."""

import os
from typing import NamedTuple

import numpy as np

from mirrored.backends.cuda import nccl
from mirrored.graph import dtypes
from tests.fake_driver.kernels import Work

_DTYPES = {number: dtypes.to_numpy(dtype) for dtype, number in nccl._TYPES.items()}


class _Call(NamedTuple):
    what: tuple  # its name, count, dtype and root
    address: int
    card: int
    stream: int


class LocalNccl:
    def __init__(self, machine):
        self.machine, self.group, self.calls, self.corrupts = machine, None, [], False

    def get_version(self):
        return 22809

    def comm_init_all(self, count, devices):
        assert self.machine.driver.current.card in devices, "NCCL would start another card"
        assert len(set(devices)) == count, "Duplicate GPU detected"
        self.cards, self.has_peer_copies = devices, "NCCL_P2P_DISABLE" not in os.environ
        return devices

    def group_start(self):
        assert self.machine.driver.captured is None, "capturing for several cards can deadlock"
        self.group = []

    def all_reduce(self, source, target, count, dtype, op, card, stream):
        self.group.append(_Call(("all_reduce", count, dtype, None), target, card, stream))

    def reduce(self, source, target, count, dtype, op, root, card, stream):
        self.group.append(_Call(("reduce", count, dtype, root), target, card, stream))

    def broadcast(self, source, target, count, dtype, root, card, stream):
        self.group.append(_Call(("broadcast", count, dtype, root), target, card, stream))

    def group_end(self):
        calls, self.group, driver = self.group, None, self.machine.driver
        ((name, count, dtype, root),) = {call.what for call in calls}
        assert [call.card for call in calls] == self.cards, "some ranks would wait for ever"
        nbytes = count * _DTYPES[dtype].itemsize
        for call in calls:
            assert driver.owners[call.stream].card == call.card
            driver.stack.append(driver.owners[call.stream])
            driver.launch(call.stream, Work(name, [(call.address, nbytes, True)]))
            driver.stack.pop()
        arrays = [self.machine.bytes_at(call.address)[:nbytes].view(_DTYPES[dtype]) for call in calls]
        with np.errstate(all="ignore"):
            result = arrays[root].copy() if name == "broadcast" else sum(arrays[1:], arrays[0] + self.corrupts)
        for array in [arrays[root]] if name == "reduce" else arrays:
            array[:] = result
        self.calls.append(name)
