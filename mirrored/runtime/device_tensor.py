"""Tensors that live on the devices: a step's results, kept there until someone asks for their values."""

from collections import defaultdict, deque
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple
from weakref import finalize, ref

import numpy as np

from mirrored.backends import gpu_interchange, shared_backend
from mirrored.backends.base import Backend, Block, Transfer
from mirrored.compiler.program import Slot
from mirrored.devices.device import Device, placement_in_force
from mirrored.graph import dtypes
from mirrored.graph.tensor import Array, Tensor, constant
from mirrored.runtime.step import Step

_MOST_SPARE = 2  # sets of blocks that are kept for each output
_DLPACK_CPU, _DLPACK_CUDA, _DLPACK_CUDA_MANAGED = 1, 2, 13  # values of DLDeviceType


class _Memory(NamedTuple):
    """The device memory that holds a tensor's values."""

    backend: Backend
    blocks: list[Block]  # one for each replica
    shards: tuple[range, ...] | None  # each replica's rows, unless all have the whole tensor
    is_foreign: bool = False  # whether it is another library's, which may reuse it as soon as we let go

    @property
    def is_on_the_only_replica(self) -> bool:
        """Whether one replica has every row. A cluster's worker has one block too, but only some of the rows."""
        return len(self.blocks) == 1 and self.backend.group.size == 1


class OffHostTensor(Tensor):
    """A tensor whose values may be on a device. Reading `data` waits for them, and copies them to the host.

    While they are whole on a GPU, other libraries can use them there, through DLPack or the CUDA Array Interface.
    """

    def __init__(self, spec: Tensor) -> None:
        self.shape, self.dtype, self.origin, self.node = spec.shape, spec.dtype, None, None

    @property
    def data(self) -> Array:  # type: ignore[override]
        return self._fetch()

    def _fetch(self) -> Array:
        raise NotImplementedError

    def _computed(self, on_gpu: bool = False) -> Tensor:
        """The tensor once computed: a `DeviceTensor` or a plain one. `on_gpu` prefers the former."""
        return self

    @property
    def _gpus(self) -> tuple[Device, ...] | None:
        """The GPUs that hold the values or will compute them, or None for the CPU."""
        raise NotImplementedError

    @property
    def _is_fetched(self) -> bool:
        raise NotImplementedError

    def _shareable(self) -> "DeviceTensor | None":
        """The tensor as one that other libraries can use on the GPU, or None if it is on the host or sharded."""
        value = self._computed(on_gpu=True)
        return value if isinstance(value, DeviceTensor) and value._gpus and not value._is_sharded else None

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        if self.dtype == "bfloat16" or (value := self._shareable()) is None:
            raise AttributeError("Only a tensor that is whole on a GPU, and not bfloat16, has this interface.")
        address = value._lend().address if self.size else 0
        # No stream means that nothing is left to wait for. PyTorch refuses memory that is marked as read-only.
        typestr = np.dtype(dtypes.to_numpy(self.dtype)).str
        return {"version": 3, "shape": self.shape, "typestr": typestr, "data": (address, False), "stream": None}

    def __dlpack_device__(self) -> tuple[int, int]:
        value = self._shareable()
        return (_DLPACK_CPU, 0) if value is None else (_DLPACK_CUDA, value._memory.backend.devices[0].index)

    def __dlpack__(self, **options: Any) -> Any:
        if (value := self._shareable()) is None:
            return super().__dlpack__(**options)
        if (options.get("dl_device") or (None,))[0] == _DLPACK_CPU:
            if options.get("copy") is False:
                raise BufferError("The tensor is on a GPU, so it cannot reach the host without a copy.")
            return super().__dlpack__(**options | {"stream": None})
        return gpu_interchange().to_dlpack(value._lend(), self.shape, dtypes.to_numpy(self.dtype), options)

    def __reduce__(self) -> tuple[Any, ...]:
        return Tensor, (self.shape, self.dtype, self.data), {"mask": self.mask, "logits": self.logits}


class DeviceTensor(OffHostTensor):
    """A tensor in the replicas' memory. `check()` is called before each use, and raises if its step has failed."""

    def __init__(self, spec: Tensor, memory: _Memory, check: Callable[[], None]) -> None:
        super().__init__(spec)
        self._memory, self._check = memory, check
        self._on_host: Array | None = None
        self._recycling: Any = None  # the finalizer that gives its blocks back to their pool

    def _fetch(self) -> Array:
        if self._on_host is None:
            self._check()
            backend, blocks, shards, _ = self._memory
            out = np.empty(self.shape, dtypes.to_numpy(self.dtype))
            for replica, part in enumerate([out[rows.start : rows.stop] for rows in shards] if shards else [out]):
                backend.download(replica, blocks[replica], part)
            backend.synchronize()
            self._on_host = out
        return self._on_host

    @property
    def _gpus(self) -> tuple[Device, ...] | None:
        devices = self._memory.backend.devices
        return devices if devices[0].kind == "gpu" else None

    @property
    def _is_fetched(self) -> bool:
        return self._on_host is not None

    @property
    def _is_sharded(self) -> bool:
        return self._memory.shards is not None and len(self._memory.shards[0]) < len(self)

    def _lend(self) -> Block:
        """The first replica's block, for another library. We cannot see that library's work, so it is never reused."""
        self._check()
        self._memory.backend.synchronize()
        if self._recycling:
            self._recycling.detach()
        return self._memory.blocks[0]


def gpus_of(tensor: Tensor) -> tuple[Device, ...] | None:
    return tensor._gpus if isinstance(tensor, OffHostTensor) else None


def is_on_gpu(array: Any) -> bool:
    """Whether it is another library's array in a GPU's memory."""
    if isinstance(array, Tensor | type):
        return False
    if hasattr(array, "__dlpack_device__"):
        return array.__dlpack_device__()[0] in (_DLPACK_CUDA, _DLPACK_CUDA_MANAGED)
    return hasattr(array, "__cuda_array_interface__")


def from_dlpack(array: Any) -> Tensor:
    """Wrap another library's array as a tensor. One on a GPU is shared without a copy, and one on the host is copied.

    `array` may come from CuPy, PyTorch, JAX, Numba or NumPy: it needs `__dlpack__` or `__cuda_array_interface__`. It
    keeps its dtype. An array on a GPU must be contiguous, and must not change while the tensor is in use.

    ```pycon
    >>> mirrored.from_dlpack(np.arange(3, dtype="int32"))
    Tensor([0, 1, 2], dtype=int32)

    ```
    """
    if isinstance(array, Tensor):
        return array
    if not is_on_gpu(array):
        if not hasattr(array, "__dlpack__"):
            raise TypeError(f"`from_dlpack` needs an array that has `__dlpack__`, but got a {type(array).__name__}.")
        values = np.from_dlpack(array)
        return constant(values, dtypes.standardize(values.dtype))
    card, block, shape, dtype = gpu_interchange().borrow(array)
    devices = scope.devices if (scope := placement_in_force()) else ()
    is_in_scope = len(devices) == 1 and devices[0].whole == card and not devices[0].part  # perhaps on a user's stream
    memory = _Memory(shared_backend(devices if is_in_scope else (card,)), [block], None, is_foreign=True)
    return DeviceTensor(Tensor(shape, dtypes.standardize(dtype)), memory, card.synchronize)


def write_input(step: Step, number: int, value: Tensor, is_whole: bool) -> None:
    """Give each replica its rows of a known tensor, or all of it. What is on the replicas already stays there."""
    shards = None if is_whole else step.program.shards
    value = value._computed() if isinstance(value, OffHostTensor) else value
    if isinstance(value, DeviceTensor) and is_resident(value, step.backend) and _fits(value, shards):
        value._check()
        _copy_input(step, number, value, shards)
        if value._memory.is_foreign:
            step.backend.synchronize()
        return
    assert value.data is not None
    for replica in range(len(step.backend.devices)):
        own = value.data[shards[replica].start : shards[replica].stop] if shards else value.data
        step.backend.write(replica, step.input_block(replica, number), own)


def is_resident(value: Tensor, backend: Backend) -> bool:
    """Whether the tensor is in the memory of this back end's replicas."""
    return isinstance(value, DeviceTensor) and value._memory.backend is backend


def _fits(value: DeviceTensor, shards: tuple[range, ...] | None) -> bool:
    """Whether each replica already has the rows that `shards` gives it."""
    return value._memory.is_on_the_only_replica or value._memory.shards in (None, shards)


def _copy_input(step: Step, number: int, value: DeviceTensor, shards: tuple[range, ...] | None) -> None:
    backend, blocks, own_shards, _ = value._memory
    for replica, block in enumerate(blocks):
        target = step.input_block(replica, number)
        if shards == own_shards or value._memory.is_on_the_only_replica:
            backend.copy(replica, [(block, target)])
        elif shards and shards[replica]:
            backend.gather(replica, [Transfer(block, target, value.nbytes // len(value))], shards[replica], None)


class ResultPool:
    """A pool of memory for one step's results. Allocating and freeing would stall a GPU, so blocks are reused."""

    def __init__(self) -> None:
        self._spare: dict[int, deque[list[Block]]] = defaultdict(partial(deque, maxlen=_MOST_SPARE))

    def reserve(self, step: Step) -> list[list[Block]]:
        """Blocks for each output. Call this before the step runs, so that a lack of memory changes nothing."""
        return [self._take(step, number) for number in range(len(step.outputs))]

    def _take(self, step: Step, number: int) -> list[Block]:
        if spare := self._spare[number]:
            return spare.pop()
        sizes = (buffer.nbytes for buffer in step.program.bound[Slot("output", number)])
        return [step.backend.allocate_for_program(replica, nbytes) for replica, nbytes in enumerate(sizes)]

    def keep(self, step: Step, reserved: list[list[Block]], check: Callable[[], None]) -> list[DeviceTensor]:
        """Copy the latest results into the `reserved` blocks, where the next run will not overwrite them."""
        slots = [Slot("output", number) for number in range(len(reserved))]
        for replica in range(len(step.backend.devices)):
            pairs = [(step.blocks[replica, slot], own[replica]) for slot, own in zip(slots, reserved, strict=True)]
            step.backend.copy(replica, pairs)
        tensors = []
        for slot, spec, blocks in zip(slots, step.outputs, reserved, strict=True):
            shards = step.program.shards if slot in step.program.split_outputs else None
            tensors.append(tensor := DeviceTensor(spec, _Memory(step.backend, blocks, shards), check))
            tensor._recycling = finalize(tensor, _give_back, ref(self._spare[slot.number]), blocks)
            tensor._recycling.atexit = False
        return tensors


def _give_back(spare: "ref[deque[list[Block]]]", blocks: list[Block]) -> None:
    if (pool := spare()) is not None:
        pool.append(blocks)
