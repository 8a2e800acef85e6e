"""`keras.ops.grad` and `jvp`, which work both inside and outside a step."""

from collections.abc import Callable
from typing import Any

from keras.src import tree
from keras.src.backend.common.backend_utils import standardize_argnums

from keras_mirrored.src.tensors import convert_to_tensor
from mirrored import ops
from mirrored.devices.discovery import list_devices
from mirrored.graph.custom import stop_gradient
from mirrored.graph.tensor import Tensor
from mirrored.graph.trace import current_trace
from mirrored.runtime.function import Function
from mirrored.tape import GradientTape


def _traced(body: Callable[[], Any]) -> Any:
    """Only a trace can be differentiated. Outside one, `body` is compiled for the CPU and run once."""
    if current_trace() is not None:
        return body()
    results = Function(lambda _: body(), tuple(list_devices("cpu")))(())
    return tree.map_structure(lambda x: convert_to_tensor(x, x.dtype) if hasattr(x, "dtype") else x, results)


def _watched(tape: GradientTape, nest: Any) -> Any:
    """New tensors, so that one which is passed twice has a gradient for each place."""
    sources = tree.map_structure(lambda x: stop_gradient(convert_to_tensor(x)), nest)
    tape.watch(tree.flatten(sources))
    return sources


def _gradients(tape: GradientTape, targets: Any, sources: Any, seeds: Any = None) -> Any:
    leaves: list[Tensor] = tree.flatten(sources)
    found = tape.gradient(tree.flatten(targets), leaves, seeds and tree.flatten(seeds))
    filled = [ops.zeros_like(x) if g is None else g for x, g in zip(leaves, found, strict=True)]
    return tree.pack_sequence_as(sources, filled)


def grad(f: Callable[..., Any], argnums: Any = 0) -> Callable[..., Any]:
    def gradient(*args: Any, **kwargs: Any) -> Any:
        positions = standardize_argnums(argnums, len(args))

        def body() -> Any:
            with GradientTape() as tape:
                sources = {position: _watched(tape, args[position]) for position in positions}
                result = f(*(sources.get(position, x) for position, x in enumerate(args)), **kwargs)
            return _gradients(tape, convert_to_tensor(result), tuple(sources.values()))

        return _traced(body)[0] if isinstance(argnums, int) else _traced(body)

    return gradient


def jvp(fun: Callable[..., Any], primals: Any, tangents: Any, has_aux: bool = False) -> Any:
    """The backward pass is linear in its seeds, so its own backward pass is the forward derivative."""

    def body() -> Any:
        with GradientTape() as tape:
            sources = _watched(tape, list(primals))
            results, *aux = fun(*sources) if has_aux else [fun(*sources)]
        with GradientTape() as outer:
            seeds = _watched(outer, [ops.zeros_like(y) for y in tree.flatten(results)])
            pulled = _gradients(tape, results, sources, seeds)
        return results, tree.pack_sequence_as(results, _gradients(outer, pulled, seeds, list(tangents))), *aux

    return _traced(body)
