"""`keras.ops.grad` and `jvp`."""

from collections.abc import Callable
from typing import Any

from keras.src import tree
from keras.src.backend.common.backend_utils import standardize_argnums

from keras_mirrored.src.tensors import convert_to_tensor
from mirrored import ops
from mirrored.graph.custom import stop_gradient
from mirrored.graph.tensor import Tensor
from mirrored.tape import GradientTape


def _watched(tape: GradientTape, nest: Any) -> Any:
    """Watch an alias of each tensor, so that a tensor which is passed twice gets a gradient for each position."""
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
        with GradientTape() as tape:
            sources = {place: _watched(tape, args[place]) for place in standardize_argnums(argnums, len(args))}
            result = convert_to_tensor(f(*(sources.get(place, x) for place, x in enumerate(args)), **kwargs))
        gradients = _gradients(tape, result, tuple(sources.values()))
        return gradients[0] if isinstance(argnums, int) else gradients

    return gradient


def jvp(fun: Callable[..., Any], primals: Any, tangents: Any, has_aux: bool = False) -> Any:
    """Forward mode from two reverse passes: a vjp is linear in its cotangents, so its own vjp is the jvp."""
    with GradientTape() as tape:
        sources = _watched(tape, list(primals))
        results, *aux = fun(*sources) if has_aux else [fun(*sources)]
    with GradientTape() as outer:
        seeds = _watched(outer, [ops.zeros_like(y) for y in tree.flatten(results)])
        pulled = _gradients(tape, results, sources, seeds)
    return results, tree.pack_sequence_as(results, _gradients(outer, pulled, seeds, list(tangents))), *aux
