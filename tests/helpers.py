"""What tests of every layer of the package share."""

from itertools import cycle, islice

from mirrored.devices.discovery import list_devices
from mirrored.distribute.strategy import MirroredStrategy
from mirrored.graph.tensor import Tensor
from mirrored.runtime.function import Function


def replicas(backend, count=1):
    """A strategy with `count` replicas, spread over every physical card that there is."""
    return MirroredStrategy(list(islice(cycle(list_devices(backend)), count)))


def compiled(function, *arrays, backend="cpu", count=1):
    """`function(*arrays)` as a compiled step. With several replicas, axis 0 of every array is the batch."""
    return Function(lambda data: function(*data), replicas(backend, count).devices)(arrays)


def program_of(function, *arrays, count=1):
    """The program that `compiled` would run."""
    specs = tuple(Tensor(array.shape, array.dtype.name) for array in arrays)
    return Function(lambda data: function(*data), replicas("cpu", count).devices).step_for(specs).program
