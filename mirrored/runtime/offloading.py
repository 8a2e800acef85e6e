"""Which work outside a step goes to a GPU, and to which. Nothing here starts CUDA, except `default_placement`."""

import os
import threading
import warnings
from collections.abc import Iterable, Sequence
from contextlib import suppress
from contextvars import ContextVar
from weakref import WeakValueDictionary

from mirrored.cluster import launchers
from mirrored.cluster.joining import joined
from mirrored.devices import cards, discovery
from mirrored.devices.device import CPU, Device, Placement, placement_in_force
from mirrored.devices.state import per_process
from mirrored.graph.primitive import Primitive
from mirrored.graph.tensor import Node, Tensor
from mirrored.runtime.storage import Storage

HEAVY = 1 << 28  # multiply-adds, from which work on host data is worth compiling and copying for
ON_HOST = Placement((CPU,))

# While a model's Python runs: where the model was last built, loaded or run.
models_placement: ContextVar[Placement | None] = ContextVar("models_placement", default=None)


def may_offload() -> bool:
    """Whether ops outside a step may use a GPU. Not on a cluster, where one worker may make a call alone."""
    return discovery.may_have_gpus() and joined().size == 1


def chosen_placement(homes: Iterable[tuple[Device, ...] | None] = ()) -> Placement | None:
    """The placement of the innermost scope, else of the model being called, else of the first of the `homes`."""
    chosen = placement_in_force() or models_placement.get() or next((Placement(at) for at in homes if at), None)
    return chosen and chosen._replace(sync_batch_norm=True)  # a call's result never depends on the replicas


def default_placement() -> Placement:
    """The first GPU, except for data loaders' threads and processes and a job's tasks, which would all crowd it."""
    is_main = threading.current_thread() is threading.main_thread() and not cards.is_child_process()
    is_alone = (launch := launchers.detect()) is None or launch.size == 1
    return Placement((discovery.default_device(),)) if is_main and is_alone else ON_HOST


def is_gpu(placement: Placement) -> bool:
    return placement.devices[0].kind == "gpu"


def multiply_adds(op: Primitive, tensors: Sequence[Tensor]) -> float:
    """The work of a matmul or convolution, from its operands and results. Other ops cost like a copy, and give 0."""
    return op.cost(*tensors) if op.cost and op.is_library_call else 0


def total_multiply_adds(nodes: Iterable[Node]) -> float:
    return sum(
        multiply_adds(node.op, (*node.inputs, *node.outputs))
        + sum(total_multiply_adds(body.nodes) * node.attrs.get("length", 1) for body in node.attrs.get("bodies", ()))
        for node in nodes
    )


def warn_of_fallback(what: str, error: Exception) -> None:
    warnings.warn(f"{what} runs in NumPy on the CPU, since it could not on the GPU: {error}", stacklevel=2)


@per_process
def _moved() -> WeakValueDictionary[int, Tensor | Storage]:
    return WeakValueDictionary()


def return_before_fork(values: Iterable[Tensor | Storage]) -> None:
    """Have these values copied to the host before any fork, since a forked child cannot reach the GPU."""
    _moved().update({id(value): value for value in values})


def _before_fork() -> None:
    for reference in _moved().valuerefs():
        _moved().pop(reference.key, None)
        if isinstance(value := reference(), Tensor):
            with suppress(ValueError):  # it comes from a step that has failed, as whoever reads it will hear
                value._known()
        elif value is not None and (backend := value.backend):
            value.leave_whole_mirror(backend)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork)
