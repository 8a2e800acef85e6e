"""`all_reduce` and `broadcast` on users' own arrays, through the same collectives that a training step uses."""

from collections.abc import Callable, Sequence
from itertools import count
from typing import Any

import numpy as np

from mirrored import config
from mirrored.backends import backend_for
from mirrored.backends.base import Workspace
from mirrored.compiler import fused_kernels
from mirrored.compiler.exchange.collectives import Collectives
from mirrored.compiler.memory import plan_memory
from mirrored.compiler.program import Buffer, Instruction, Program, Slot
from mirrored.compiler.schedule import add_waits
from mirrored.devices import links
from mirrored.devices.copying import copy, device_of
from mirrored.devices.device import CPU, Placement
from mirrored.graph import dtypes
from mirrored.runtime.step import Step

_INPUT, _OUTPUT = Slot("input"), Slot("output")
_Body = Callable[[Collectives, Sequence[Buffer], Sequence[Buffer]], list[Instruction]]


def all_reduce(placement: Placement, arrays: Sequence[Any]) -> list[Any]:
    check_one_each(placement, arrays)
    arrays = [_as_array(array) for array in arrays]
    kinds = [f"{array.dtype}{list(array.shape)}" for array in arrays]
    if len(set(kinds)) > 1 or arrays[0].dtype == bool:
        raise ValueError(f"`arrays` must be numbers of one shape and dtype, but got {', '.join(kinds)}.")

    def body(collectives: Collectives, inputs: Sequence[Buffer], outputs: Sequence[Buffer]) -> list[Instruction]:
        slot, dtype = collectives.new_slot("exchange"), dtypes.widened(inputs[0].dtype)
        buckets = [x._replace(slot=slot, dtype=dtype) for x in inputs]
        instructions, result = collectives.all_reduce(buckets, "sum")
        totals = [bucket._replace(slot=result) for bucket in buckets]
        return [*map(fused_kernels.assign, buckets, inputs), *instructions, *map(fused_kernels.assign, outputs, totals)]

    return _run(placement, body, dict(enumerate(arrays)))


def broadcast(placement: Placement, array: Any) -> list[Any]:
    array, cards = _as_array(array), [device.whole for device in placement.devices]
    owner = cards.index(device_of(array)) if device_of(array) in cards else 0

    def body(collectives: Collectives, inputs: Sequence[Buffer], outputs: Sequence[Buffer]) -> list[Instruction]:
        return [fused_kernels.assign(outputs[owner], inputs[owner]), *collectives.broadcast(outputs, owner)]

    return _run(placement, body, {owner: array})


def check_one_each(placement: Placement, arrays: object) -> None:
    count = len(placement.devices)
    if not isinstance(arrays, list | tuple) or len(arrays) != count:
        got = len(arrays) if isinstance(arrays, list | tuple) else f"a {type(arrays).__name__}"
        wanted = f"{count} array{'s' * (count > 1)}"
        raise ValueError(f"`arrays` must be a list of {wanted}, one for each replica in this process, but got {got}.")


def is_on_card(value: object) -> bool:
    return hasattr(value, "__cuda_array_interface__")


def _as_array(value: Any) -> Any:
    return value if is_on_card(value) else np.asarray(value)


def _run(placement: Placement, body: _Body, arrays: dict[int, Any]) -> list[Any]:
    first, homes = next(iter(arrays.values())), {replica: device_of(array) for replica, array in arrays.items()}
    shape, dtype, backend = first.shape, dtypes.standardize(first.dtype), backend_for(placement.devices)
    step = Step(_program(placement, body, first.size, dtype), [], None, Workspace(backend), config.current())
    for replica, array in arrays.items():
        block = step.input_block(replica, 0)
        if homes[replica] != CPU and homes[replica] == placement.devices[replica].whole:
            copy(backend.view(replica, block, shape, dtype), array if array.flags.c_contiguous else _dense(array))
        else:
            backend.write(replica, block, CPU.put(array) if homes[replica] != CPU else array)
    step.run()
    backend.synchronize()
    fetch = backend.read if set(homes.values()) == {CPU} else backend.view
    return [fetch(replica, step.blocks[replica, _OUTPUT], shape, dtype) for replica in range(len(backend.devices))]


def _dense(array: Any) -> Any:
    with device_of(array) as device:
        device.synchronize()
        return array.copy(order="C")


def _program(placement: Placement, body: _Body, size: int, dtype: str) -> Program:
    numbers, replicas = count(), range(len(placement.devices))
    collectives = Collectives(links.usable(placement), placement.all_reduce, lambda kind: Slot(kind, next(numbers)))
    bound = {slot: tuple(Buffer.dense(r, slot, (size,), dtype) for r in replicas) for slot in (_INPUT, _OUTPUT)}
    instructions = [i for i in body(collectives, bound[_INPUT], bound[_OUTPUT]) if i.outputs[0].size]
    shards = (range(1),) * len(replicas)
    return add_waits(plan_memory(Program(instructions, shards, {}, bound, set(), collectives.host_bytes)))
