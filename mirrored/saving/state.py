"""The file of a backup: everything that training changes in a model, with no config."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np

from mirrored import random
from mirrored.graph.tensor import Array
from mirrored.saving import files, optimizer_states, structure
from mirrored.saving.contents import Contents
from mirrored.saving.file_slice import FileSlice
from mirrored.saving.matching import Pairs, match_weights
from mirrored.variables import NonRevertibleVariable, Variable

_GROUP = "__state__"


def write_state(
    path: Path,
    model: Any,
    extra: dict[str, Any],
    arrays: Mapping[str, Any] | None = None,
    sums: Sequence[Variable] = (),
) -> None:
    """Atomically write the weights, optimizers, loss scales, random state, metrics' `sums`, `extra` and `arrays`.

    `extra` must be ready for JSON. The file is also a `.weights.h5`, which `load_weights` reads.
    """
    from mirrored.saving import keyed
    from mirrored.saving.writer import writing

    contents = Contents({**structure.own_weights_by_path(model)}, True, optimizers=optimizer_states.collect(model))
    contents.seeds, contents.structure = structure.seeds(model), structure.describe(model)
    arrays = arrays or {}
    with files.creating(path) as file, writing(FileSlice(file)) as writer:
        keyed.write(writer, contents)
        group = writer.root.create_group(_GROUP)
        group.attrs["extra"], group.attrs["names"] = json.dumps(extra), json.dumps(list(arrays))
        group.attrs["kinds"] = json.dumps(_kinds(model))
        writer.numbered(group, "arrays", list(arrays.values()))
        writer.numbered(group, "tallies", _non_revertible(model))
        writer.numbered(group, "metrics", list(sums))
        stacks, parted = group.create_group("parts"), list[int]()
        for number, slot in enumerate(_slots(model)):
            if np.any(stack := np.array(slot.storage.parts())):
                writer.array(stacks, str(len(parted)), stack)
                parted.append(number)
        group.attrs["parted"] = json.dumps(parted)


def read_extra(path: Path) -> dict[str, Any]:
    """The `extra` of `write_state` alone, by which to decide whether to restore the rest."""
    with _root(path) as root:
        return root.group(_GROUP).json("extra")


def read_state(path: Path, model: Any, sums: Sequence[Variable] = ()) -> tuple[dict[str, Any], dict[str, Array]]:
    """Restore what `write_state` wrote, and return its `extra` and `arrays`.

    Layers and optimizers are built if need be. If the file is damaged or of another model, this raises a
    ValueError and changes no value. Leave out `sums` if the metrics are about to be reset anyway.
    """
    from mirrored.saving import extras, keyed

    with _root(path) as root:
        group, contents, pairs = root.group(_GROUP), keyed.read(root), Pairs()
        structure.restore(model, contents.structure or {}, freeze=False)
        match_weights(model, contents, pairs)
        _match_optimizers(model, contents, pairs)
        for own, saved in zip_longest(_kinds(model), group.json("kinds"), fillvalue="nothing"):
            if own != saved:
                raise ValueError(f"it is of another model, with {saved} where this one has {own}.")
        pairs.add("the random state", structure.seeds(model), contents.seeds)
        pairs.add("the state of the layers", _non_revertible(model), group.numbered("tallies"))
        if sums:
            saved_sums = group.numbered("metrics")
            if len(saved_sums) < len(sums) and extras.version(root) < 3:  # those left out a metric's plain variables
                sums = [variable for variable in sums if isinstance(variable, NonRevertibleVariable)]
            pairs.add("the state of the metrics", list(sums), saved_sums)
        arrays = {name: item.numpy() for name, item in zip(group.json("names"), group.numbered("arrays"), strict=True)}
        extra = group.json("extra")
        pairs.parts = _match_parts(group, _slots(model))
        pairs.assign(model)
    return extra, arrays


def _slots(model: Any) -> list[Variable]:
    return [variable for optimizer in structure.optimizers(model).values() for variable in optimizer.variables]


def _match_parts(group: Any, slots: list[Variable]) -> dict[Variable, Any]:
    """Each replica's own accumulated gradients. Resuming from only their sum would round differently."""
    stacks = group.numbered("parts") if "parts" in group else []
    pairs = zip(group.json("parted") if stacks else (), stacks, strict=True)
    found = {slots[number]: stack for number, stack in pairs if number in range(len(slots))}
    return {v: stack for v, stack in found.items() if (stack.shape[1:], stack.dtype.name) == (v.shape, v.dtype)}


@contextmanager
def _root(path: Path) -> Iterator[Any]:
    from mirrored.saving import extras, hdf5

    with files.opening(path) as (file, size), hdf5.open_root(FileSlice(file, 0, size)) as root:
        extras.version(root)
        yield root


def _match_optimizers(model: Any, contents: Contents, pairs: Pairs) -> None:
    optimizers = structure.optimizers(model)
    if optimizers.keys() != contents.optimizers.keys():
        raise ValueError(f"the model has the optimizers {list(optimizers)}, the file {list(contents.optimizers)}.")
    if model.compiled:
        model._scale_loss_if_needed()  # its layers may have been made only now
    for path, optimizer in optimizers.items():
        state = contents.optimizers[path]
        optimizer_states.prepare(model, optimizer, state)
        same_scaling = len(state.loss_scale) == len(optimizer.loss_scale_variables)
        if not same_scaling or not optimizer_states.match(model, optimizer, state, pairs):
            raise ValueError(f"the state of `{path}` is that of another kind of optimizer, or of other weights.")


def _kinds(model: Any) -> list[str]:
    """Each part's class and activation, to tell apart models whose weights have equal shapes. Names would vary."""

    def kind(part: Any) -> str:
        activation = getattr(getattr(part, "activation", None), "__name__", None)
        return f"{type(part).__name__}({activation})" if activation else type(part).__name__

    return [kind(part) for path, part in structure.parts(model).items() if path]


def counters(model: Any) -> list[Variable]:
    """The variables, other than metrics, that even an evaluation step may change."""
    return [*structure.seeds(model), *_non_revertible(model)]


def _non_revertible(model: Any) -> list[Variable]:
    """The global seed generator's state, and the layers' non-revertible variables."""
    return [random._global.state, *model._flatten_attributes(NonRevertibleVariable)]


def metric_variables(model: Any) -> list[Variable]:
    return list(dict.fromkeys(variable for metric in model.metrics for variable in metric.variables))
