"""Matching what a model is given to the inputs that it declares."""

from typing import Any

import numpy as np

from mirrored import ops, tree
from mirrored.graph import dtypes
from mirrored.graph.reductions import require
from mirrored.graph.tensor import Shape, Tensor, as_tensor
from mirrored.layers.arguments import recast
from mirrored.layers.context import enclosing_call
from mirrored.layers.masks import with_masks
from mirrored.layers.strings import STRING, Text, holds_text, separate_texts
from mirrored.layers.symbolic import KerasTensor, symbols


def conform(declared: Any, inputs: Any, mask: Any = None) -> list[Any]:
    """A tensor of the right shape and dtype for each of the `declared` inputs."""
    wanted = symbols(declared)
    given = matched(declared, separate_texts(inputs, len(wanted)))
    if len(given) != len(wanted):
        names = ", ".join(repr(x.name) for x in wanted)
        raise ValueError(f"expected {len(wanted)} input(s) ({names}), but got {len(given)}.")
    tensors = [_fitted(symbol, x) for symbol, x in zip(wanted, given, strict=True)]
    return tensors if mask is None else with_masks(tensors, matched(declared, mask))


def matched(declared: Any, given: Any) -> list[Any]:
    """The leaves of `given` in the order of the declared ones. Whatever has names is matched by name."""
    if isinstance(given, list | tuple) and holds_text(given):  # one array, written as a list
        return [given]
    parts = declared if isinstance(declared, dict) else {x.name: x for x in symbols(declared)}
    names = getattr(declared, "_fields", list(parts))
    if set(getattr(given, "_fields", [None])) == set(names):  # a named tuple
        given, parts = given._asdict(), declared._asdict() if hasattr(declared, "_fields") else parts
    if isinstance(given, dict):
        if missing := [key for key in parts if key not in given]:
            raise ValueError(f"the inputs {missing} are missing from a dict with the keys {list(given)}.")
        keys = sorted(parts) if isinstance(declared, dict) else parts
        return [leaf for key in keys for leaf in matched(parts[key], given[key])]
    if isinstance(declared, list | tuple) and isinstance(given, list | tuple) and len(declared) == len(given):
        return [leaf for pair in zip(declared, given, strict=True) for leaf in matched(*pair)]
    if isinstance(given, list | tuple) and len(given) == 1:
        return matched(declared, given[0])
    leaves = tree.flatten(given)
    if len(leaves) > 1 and (keys := tree.unsorted_keys(declared)) and not _shapes_tell(declared, leaves):
        raise ValueError(
            f"the inputs are a dict with the keys {keys}, so a list is ambiguous: it could be in that order, "
            "or in the order of the sorted keys. Pass a dict."
        )
    return leaves


def in_sorted_order(layer: Any, args: Any) -> Any:
    """Turn a recorded call's flat list into the model's dict of inputs, in the order of the sorted keys."""
    declared = getattr(getattr(layer, "_network", None), "inputs", None)
    if not args or not isinstance(args[0], list | tuple) or not tree.unsorted_keys(declared):
        return args
    leaves = tree.flatten(args[0])
    is_flat = not hasattr(args[0], "_fields") and len(leaves) == len(args[0]) == len(tree.flatten(declared))
    return (tree.pack_like(declared, leaves), *args[1:]) if is_flat and len(leaves) > 1 else args


def _shapes_tell(declared: Any, leaves: list[Any]) -> bool:
    """Whether a list fits the inputs in the order of their sorted keys, and not in the order they were written in."""
    as_written = [x for _, x in tree.Finder().find({"": declared}, KerasTensor)]
    return _all_fit(symbols(declared), leaves) and not _all_fit(as_written, leaves)


def _all_fit(wanted: list[KerasTensor], leaves: list[Any]) -> bool:
    try:
        for symbol, x in zip(wanted, leaves, strict=True):
            _fitted_shape(symbol, getattr(x, "shape", ()))
    except ValueError:
        return False
    return True


def _fitted(symbol: KerasTensor, given: Any) -> Any:
    x = Text.of(given) if holds_text(given) else given if isinstance(given, Text) else as_tensor(given)
    if symbol.dtype == STRING and not isinstance(x, Text):
        raise ValueError(f"input {symbol.name!r} must hold strings, but got {x.dtype}.")
    if symbol.dtype != STRING and isinstance(x, Text):
        x.refuse(f'Give input {symbol.name!r} dtype="string", and pass it through')
    shape = _fitted_shape(symbol, x.shape)
    return _fitted_dtype(symbol, x if shape == x.shape else x.reshape(shape))


def _fitted_shape(symbol: KerasTensor, given: Shape) -> Shape:
    """The shape to give an input, adding or dropping a last axis of size 1 if needed. Raises if it cannot fit."""
    shape = given
    if len(given) == symbol.ndim + 1 and given[-1] == 1:
        shape = given[:-1]
    elif len(given) == symbol.ndim - 1 and symbol.shape[-1] == 1:
        shape = (*given, 1)
    sizes = zip(symbol.shape[1:], shape[1:], strict=False)
    if len(shape) != symbol.ndim or any(wanted not in (None, size) for wanted, size in sizes):
        hint = " One sample needs a batch axis too: `x[None]`." if given == symbol.shape[1:] else ""
        raise ValueError(f"input {symbol.name!r} must have shape {symbol.shape}, but got {given}.{hint}")
    return shape


def _fitted_dtype(symbol: KerasTensor, x: Any) -> Any:
    if x.dtype == symbol.dtype:
        return x
    # Layers round to half precision by themselves, unless the numbers are tokens or labels.
    dtype, call = dtypes.widened(symbol.dtype), enclosing_call.get()
    if not dtypes.is_float(dtype):
        _require_range(symbol, x)
    elif call and x.dtype in ("int32", "uint32", "int64", "float64") and call.has_ids_beyond(dtype):
        dtype = x.dtype if call.has_ids_beyond("float64") else "float64"
    return recast(x, dtype)


def _require_range(symbol: KerasTensor, x: Tensor) -> None:
    """Refuse values outside the input's integer dtype, which a cast would silently wrap."""
    if symbol.dtype == "bool" or (not dtypes.is_float(x.dtype) and np.can_cast(x.dtype, symbol.dtype)):
        return
    least, most = int(np.iinfo(symbol.dtype).min), int(np.iinfo(symbol.dtype).max)
    message = f"Input {symbol.name!r} has the dtype {symbol.dtype}, which cannot hold {{value}}."
    wide = ops.cast(x, "float64" if dtypes.is_float(x.dtype) else "int64")
    fits = (wide > least - 1.0) & (wide < most + 1.0) if dtypes.is_float(x.dtype) else (wide >= least) & (wide <= most)
    require(fits, x, message)
