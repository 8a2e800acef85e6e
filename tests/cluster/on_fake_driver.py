"""Workers whose real CUDA back end drives fake cards, and an NCCL that does little but take notes."""

import os
import sys
import time
from types import SimpleNamespace

import mirrored
from mirrored.backends.cuda import driver, libraries, nccl
from mirrored.cluster import joining
from mirrored.graph.dtypes import ITEMSIZE
from tests import fake_driver
from tests.cluster.jobs import rank
from tests.cluster.scripts import Pondering, classifier, data, failure
from tests.fake_driver.kernels import Work

_ITEMSIZES = {number: ITEMSIZE[dtype] for dtype, number in nccl._TYPES.items()}


class Nccl:
    def __init__(self, machine):
        self.driver, self.calls, self.status, self.corrupts = machine.driver, [], 0, False

    def get_version(self):
        return 22809

    def get_unique_id(self):
        return os.urandom(128)

    def comm_init_rank(self, size, address, rank):
        assert self.driver.captured is None
        self.calls.append(
            ("init", size, bytes(address), *map(os.environ.get, ("NCCL_GRAPH_REGISTER", "NCCL_P2P_DISABLE")))
        )
        self.rank, self.size = rank, size
        return self.driver.make("CUmodule")

    def all_reduce(self, source, target, count, dtype, op, communicator, stream):
        self.enqueue(("all_reduce", count, dtype), communicator, stream, target, count * _ITEMSIZES[dtype])
        if dtype == nccl._TYPES["int32"] and self.driver.captured is None:  # as in the trial of the links
            own = self.driver.machine.bytes_at(target)[: 4 * count].view("int32")
            transport = joining.joined().transport
            transport.wait(transport.start_sum(own), "for a sum")
            own[-1] += self.corrupts

    def all_gather(self, source, target, count, dtype, communicator, stream):
        assert source == target + self.rank * count
        self.enqueue(("all_gather", count, dtype), communicator, stream, target, count * self.size)

    def reduce_scatter(self, source, target, count, dtype, op, communicator, stream):
        self.enqueue(("reduce_scatter", count, dtype), communicator, stream, target, count * _ITEMSIZES[dtype])

    def enqueue(self, call, communicator, stream, address, nbytes):
        self.driver.check_own(communicator)
        self.driver.launch(stream, Work(call[0], [(address, nbytes, True)]))
        self.calls.append((*call, "plain" if self.driver.captured is None else "captured"))

    def comm_get_async_error(self, communicator):
        return self.status

    def get_error_string(self, status):
        return "remote process exited or there was a network error"


def install(cards):
    del os.environ["MIRRORED_DEVICES"]
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    os.environ["MIRRORED_LOCKS"] = os.environ["MIRRORED_CACHE"] = os.getcwd()
    machine = fake_driver.install(cards)
    library = Nccl(machine)
    sys.modules["nccl.bindings"] = SimpleNamespace(nccl=library)
    return machine, library


def refuse(*arguments):
    raise driver.CudaError("CUDA_ERROR_NOT_SUPPORTED")


def timed_products():
    """Whether kernels would be chosen by timing, for a batch that is split and for a row that all compute."""
    mirrored.config.set_autotune(True)
    found = []
    for rows in 6, 1:
        libraries.findings().kernels.clear()
        classifier().predict_on_batch(data(rows)[0])
        found.append({settings.autotune for _, settings, _ in libraries.findings().kernels})
    return found


def train():
    machine, library = install(4)
    x, y = data(18)
    results = {"too few": failure(lambda: mirrored.MultiWorkerMirroredStrategy([1, 2]))}
    results["own"] = mirrored.MultiWorkerMirroredStrategy([3 - rank()]).devices[0].name
    with mirrored.MultiWorkerMirroredStrategy([1, 2, 3], all_reduce="host") as strategy:
        model = classifier()
    model.fit(x, y, 8, 2, verbose=0, callbacks=[mirrored.callbacks.Timeline("trace.json", 1, 0)] * (rank() == 0))
    model.predict(x, 8, verbose=0)
    if rank() == 1:  # it forgets its graph, and the others must capture theirs again with it
        model._programs = None
    model.predict(x, 8, verbose=0)
    replays = len(machine.replays)
    classifier().predict(x, verbose=0)  # in no scope
    results |= {"contexts": machine.contexts, "calls": list(library.calls), "replays": replays}
    replays = len(machine.replays)
    if rank() == 2:
        machine.driver.cuGraphInstantiate = refuse
    model.evaluate(x, y, 18, verbose=0)
    results["replays after a refusal"] = len(machine.replays) - replays
    vars(machine.driver).pop("cuGraphInstantiate", None)
    with strategy:
        return results | {"timed": timed_products(), "races": machine.races}


def loop():
    """The calls to NCCL, and how many had been made when the first basic block was replayed."""
    machine, library = install(2)
    launch, seen = machine.driver.cuGraphLaunch, []
    machine.driver.cuGraphLaunch = lambda *arguments: seen.append(len(library.calls)) or launch(*arguments)
    with mirrored.MultiWorkerMirroredStrategy():
        Pondering().predict_on_batch(data(4)[0])
    return list(library.calls), seen[0]


def corrupt_link():
    _, library = install(2)
    library.corrupts = rank() == 1
    with mirrored.MultiWorkerMirroredStrategy():
        classifier().train_on_batch(*data())


def hang(cause):
    machine, library = install(2)
    with mirrored.MultiWorkerMirroredStrategy(timeout=100):
        model = classifier()
    model.train_on_batch(*data())
    mirrored.MultiWorkerMirroredStrategy(timeout=2)
    machine.is_frozen, library.status = True, 6 * (cause == "network")
    model.train_on_batch(*data())
    time.sleep(100)  # as the host would be stuck in CUDA
    sys.exit(0)
