"""Splitting a call's arguments into arrays, which are a step's inputs, and constants, which form its cache key."""

import inspect
from collections.abc import Collection, Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np

from mirrored import tree
from mirrored.devices.copying import to_host
from mirrored.graph.operators import Operators
from mirrored.graph.tensor import Tensor, constant
from mirrored.layers.ids import EXACT_UP_TO
from mirrored.training.data.arrays import Field, field_of, with_exact_ids
from mirrored.training.data.conversion import is_array
from mirrored.variables import Variable

_BY_IDENTITY: Any = object.__hash__


class _Input(NamedTuple):
    name: str
    value: Any
    is_whole: bool  # if false, its axis 0 is the batch


class FloatPolicy(NamedTuple):
    """How float64 arrays are converted. As in `fit`, they become float32 unless a model needs the precision."""

    dtype: str = "float32"
    largest_id: float = 0


class CallArguments:
    """The arguments of one call. Calls with equal `key`s differ only in their arrays."""

    def __init__(self, bound: inspect.BoundArguments, whole: Collection[str]) -> None:
        self._bound = bound
        self.inputs: list[_Input] = []
        self.constants: dict[str, Any] = {}  # by path in the arguments, such as "options['rate']"
        self.objects: dict[str, Any] = {}  # those constants that the key knows only by their identity
        self.key = tuple((name, self._sort(name, value, name in whole)) for name, value in bound.arguments.items())

    def _sort(self, name: str, value: Any, is_whole: bool) -> Hashable:
        """Record each leaf of a nest as an input or a constant, and return the nest's part of the key."""
        if isinstance(value, dict | list | tuple):
            places = list(value) if isinstance(value, dict) else range(len(value))
            parts = {at: self._sort(f"{name}[{at!r}]", value[at], is_whole) for at in places}
            return type(value), *parts.items()
        if _is_tensor_like(value) or (is_whole and isinstance(value, int | float | np.number | np.bool_)):
            return self._add_input(name, value, is_whole or getattr(value, "shape", None) == ())
        self.constants[name] = value
        if (key := _key_by_value(value)) is not None:
            return key
        self.objects[name] = value
        return id(value)

    def _add_input(self, name: str, value: Any, is_whole: bool) -> Hashable:
        mask = value.mask if isinstance(value, Tensor) else None
        self.inputs += [_Input(name, part, is_whole) for part in (value, mask) if part is not None]
        return Tensor, is_whole, mask is None

    def tensors(self, floats: FloatPolicy) -> list[Tensor]:
        """The inputs, as tensors with values."""
        tensors = [_as_tensor(name, value, floats) for name, value, _ in self.inputs]
        _check_batch({given.name: len(x) for given, x in zip(self.inputs, tensors, strict=True) if not given.is_whole})
        return tensors

    def with_tensors(self, tensors: list[Tensor]) -> inspect.BoundArguments:
        """The arguments, with these in place of the inputs."""
        remaining = iter(tensors)
        given = {name: self._replace(name, value, remaining) for name, value in self._bound.arguments.items()}
        return inspect.BoundArguments(self._bound.signature, given)

    def _replace(self, name: str, value: Any, tensors: Iterator[Tensor]) -> Any:
        if not any(given.name == name or given.name.startswith(f"{name}[") for given in self.inputs):
            return value
        if isinstance(value, dict):
            return {key: self._replace(f"{name}[{key!r}]", item, tensors) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return tree.rebuild(value, [self._replace(f"{name}[{at}]", item, tensors) for at, item in enumerate(value)])
        tensor = next(tensors)
        if isinstance(value, Tensor) and value.mask is not None:
            tensor.mask = next(tensors)
        return tensor


def _is_tensor_like(value: Any) -> bool:
    return is_array(value) and not isinstance(value, Variable | np.generic | type)


def _key_by_value(value: Any) -> tuple[Any, Any] | None:
    """A cache key from a constant's value, or None if it compares by identity or is mutable."""
    if isinstance(value, float | complex | np.generic | slice | None):  # so NaN equals itself, and -0.0 is not 0.0
        return type(value), repr(value)
    if isinstance(value, Operators) or type(value).__hash__ is _BY_IDENTITY:
        return None
    try:
        hash(key := (type(value), frozenset(value) if isinstance(value, set) else value))
    except TypeError:
        return None
    return key


def _as_tensor(name: str, value: Any, floats: FloatPolicy) -> Tensor:
    if isinstance(value, Tensor):
        return value
    if isinstance(value, int | float):
        return constant(value, floats.dtype if isinstance(value, float) else None)
    if getattr(value, "shape", None) == ():
        scalar = _as_array(field_of(name, np.asarray(to_host(value)).reshape(1), floats.dtype), floats)
        return Tensor((), scalar.dtype.name, scalar.reshape(()))
    array = _as_array(field_of(name, value, floats.dtype), floats)
    return Tensor(array.shape, array.dtype.name, array)


def _as_array(field: Field, floats: FloatPolicy) -> Any:
    if floats.largest_id <= EXACT_UP_TO["float64"]:
        field.refuse_wrapping()
    field = with_exact_ids(field) if floats.largest_id > EXACT_UP_TO["float32"] else field
    is_ready = isinstance(field.values, np.ndarray) and field.values.dtype.isnative
    return field.values if is_ready and field.values.dtype.name == field.dtype else field.take(range(len(field.values)))


def _check_batch(rows: dict[str, int]) -> None:
    if len(set(rows.values())) > 1:
        listed = "; ".join(f"`{name}` has {count}" for name, count in list(rows.items())[:12])
        raise ValueError(
            f"Axis 0 of each array is the batch, so all must have the same number of rows, but {listed}. "
            "Name the arguments that are not batches, as in `@mirrored.function(whole=['table'])`."
        )
    if 0 in rows.values():
        raise ValueError(f"`{next(iter(rows))}` is empty: a batch needs at least one row.")
