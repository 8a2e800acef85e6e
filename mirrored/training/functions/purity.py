"""Deciding from a layer's bytecode, without running it, whether a call is pure: it only computes with ops.

Only then can a compiled program replace its Python. Anything not known to be harmless counts as a side effect.
"""

import argparse
import builtins
import dis
import enum
import functools
import math
import types
from collections import ChainMap, defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from mirrored import tree
from mirrored.graph.tensor import Tensor
from mirrored.layers.layer import Layer
from mirrored.training.assumptions import BOOKKEEPING, MOST_BYTES, MOST_ITEMS, is_library_module
from mirrored.training.bytecode import instructions, variable_names
from mirrored.variables import Variable

_VALUES = (
    type(None),
    type(...),
    int,
    float,
    str,
    bytes,
    range,
    slice,
    enum.Enum,
    np.generic,
    np.dtype,
    Tensor,
    Variable,
)
_PURE_PACKAGES = tuple(f"mirrored.{name}" for name in ("activations", "graph", "layers", "losses", "ops", "random"))
_PURE_CALLABLES = [
    *(abs, all, any, bool, dict, divmod, enumerate, float, int, isinstance, len, list, map, max, min, pow, range),
    *(reversed, round, slice, sorted, str, sum, super, tuple, zip, functools.partial, functools.reduce),
    *(np.arange, np.array, np.eye, np.linspace, np.ones, np.prod, np.zeros),
    *(function for function in vars(math).values() if callable(function)),
]
_PURE_IDS = frozenset(map(id, _PURE_CALLABLES))
_PLAIN_BASES = object, types.SimpleNamespace, argparse.Namespace

# The public methods of our own objects that users' code may call.
_PURE_METHODS = {"add_loss", "call", "compute_mask", "compute_output_shape", "get_initial_state", "get_layer", "next"}
# What the library or Python may use of an object, though no code of the user's names it.
_IMPLICIT = {
    *("arguments", "get_initial_state", "output_size", "state_size", "__array__", "__bool__", "__call__", "__float__"),
    *("__getattr__", "__getattribute__", "__getitem__", "__index__", "__int__", "__iter__", "__len__", "__next__"),
}
# Overrides that a call of a built layer never reaches.
_NOT_IN_CALLS = {
    *("build", "compile", "compute_loss", "compute_metrics", "evaluate", "fit", "from_config", "get_config"),
    *("metrics", "predict", "predict_step", "reset_metrics", "save", "summary", "test_step", "train_step"),
}
_MUTATORS = {
    *("add", "append", "clear", "discard", "extend", "fill", "insert", "pop", "popitem", "put", "remove", "resize"),
    *("reverse", "setdefault", "sort", "tofile", "update"),
}
# Catching exceptions counts too, since code can raise on placeholders where it would not on values.
_EFFECTS = {
    *("DELETE_ATTR", "DELETE_GLOBAL", "DELETE_SUBSCR", "IMPORT_NAME", "PUSH_EXC_INFO"),
    *("STORE_ATTR", "STORE_GLOBAL", "STORE_SLICE"),
}
_ATTRIBUTE_LOADS = "LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR"
_LOCAL_LOADS, _LOCAL_STORES = ("LOAD_FAST", "LOAD_DEREF"), ("STORE_FAST", "STORE_DEREF")
_LITERALS = "BUILD_LIST", "BUILD_MAP", "BUILD_CONST_KEY_MAP", "LIST_EXTEND"


class _EffectError(Exception):
    """The code may have a side effect, or depend on a value whose changes we cannot detect."""


def pure_functions(layer: Layer) -> list[types.FunctionType] | None:
    """The functions of the user's that a call of `layer` can reach, or None if the call may have effects."""
    try:
        return _Search().functions_under(layer)
    except _EffectError:
        return None


def _refuse_if(condition: object) -> None:
    if condition:
        raise _EffectError


def _is_ours(cls: type) -> bool:
    return cls.__module__.partition(".")[0] == "mirrored"


def _is_users(member: Any) -> bool:
    return isinstance(member, types.FunctionType) and not is_library_module(member.__globals__.get("__name__", ""))


class _Search:
    """Walks all that a call can reach. Bytecode does not say whose attribute it reads, so names count for all."""

    def __init__(self) -> None:
        self._names = set(_IMPLICIT)
        self._objects: list[Any] = []
        self._functions: list[types.FunctionType] = []

    def functions_under(self, root: Any) -> list[types.FunctionType]:
        seen: dict[int, Any] = {}
        pending = [root]
        while pending:
            while pending:
                if id(value := pending.pop()) not in seen:
                    seen[id(value)] = value
                    pending += self._parts(value)
            pending = [part for each in self._objects for part in self._members(each) if id(part) not in seen]
        return self._functions

    def _parts(self, value: Any) -> list[Any]:
        """The other values that must be pure for `value` to be."""
        if isinstance(value, (*_VALUES, np.ufunc)) or id(value) in _PURE_IDS:
            return []
        match value:
            case np.ndarray():
                _refuse_if(value.nbytes > MOST_BYTES or value.dtype == object)
                return []
            case list() | tuple() | set() | frozenset() | dict():
                _refuse_if(len(value) > MOST_ITEMS or isinstance(value, defaultdict))
                return list(value.values() if isinstance(value, dict) else value)
            case types.FunctionType():
                return self._function_parts(value)
            case types.MethodType():
                self._names.add(getattr(value.__func__, "__name__", ""))
                return [value.__self__, *filter(_is_users, [value.__func__])]
            case functools.partial():
                return [value.func, value.args, value.keywords]
            case property():
                return [value.fget]
            case staticmethod():
                return [value.__func__]
            case type():
                _refuse_if(not issubclass(value, Exception | np.generic))
                return []
        return self._object_parts(value)

    def _object_parts(self, value: Any) -> list[Any]:
        cls = type(value)
        is_foreign = is_library_module(cls.__module__) and not _is_ours(cls) and cls not in _PLAIN_BASES
        _refuse_if(is_foreign or not hasattr(value, "__dict__"))
        self._objects.append(value)
        if not isinstance(value, Layer):
            return []
        _refuse_if(not value.built and not is_library_module(type(value).build.__module__))
        calls = network.calls if (network := vars(value).get("_network")) else ()
        passed = tree.flatten([(call.args, call.kwargs) for call in calls])
        return [*value._sublayers(), *filter(callable, passed)]

    def _members(self, value: Any) -> Iterator[Any]:
        """The attributes and methods that a call could use."""
        for name, member in vars(value).items():
            is_hook = callable(member) and not name.endswith(("initializer", "constraint"))
            if (name in self._names or is_hook) and name not in BOOKKEEPING:
                yield member
        ours = [cls for cls in type(value).__mro__ if _is_ours(cls)]
        inherited = {name: member for cls in reversed(ours) for name, member in vars(cls).items()}
        for name in self._names & inherited.keys() - _PURE_METHODS - _IMPLICIT:
            _refuse_if(name == "losses" or (callable(inherited[name]) and not name.startswith("_")))
        yield from filter(_is_users, inherited.values())  # patched into one of our classes
        for cls in type(value).__mro__:
            for name, member in vars(cls).items() if cls not in (*ours, *_PLAIN_BASES) else ():
                is_override = name in inherited and name not in _NOT_IN_CALLS and not name.startswith("__")
                if name in self._names or is_override:
                    yield member

    def _function_parts(self, function: types.FunctionType) -> list[Any]:
        if is_library_module(module := function.__globals__.get("__name__", "")):
            _refuse_if(not module.startswith(_PURE_PACKAGES))
            return list(filter(callable, _closure(function).values()))  # it may wrap one of the user's
        self._functions.append(function)
        steps = list(instructions(function.__code__))
        values, attributes = _reads(function, steps)
        _check_changes(function.__code__, steps, attributes)
        self._names.update(steps[at].argval for at in attributes)
        return [*values, function.__defaults__, function.__kwdefaults__]


def _reads(function: types.FunctionType, steps: Sequence[dis.Instruction]) -> tuple[list[Any], list[int]]:
    """The outside values that a function loads, with `ops.nn.relu` resolved, and where it loads other attributes."""
    scopes = {"LOAD_GLOBAL": ChainMap(function.__globals__, vars(builtins)), "LOAD_DEREF": _closure(function)}
    values: list[Any] = []
    attributes, latest = [], None  # the step that gave the last of the values
    for at, step in enumerate(steps):
        last: Any = values[-1] if latest == at - 1 and not step.is_jump_target else None
        if step.opname in _ATTRIBUTE_LOADS:
            if isinstance(last, types.ModuleType) and is_library_module(last.__name__):
                values[-1], latest = getattr(last, step.argval, last), at
            else:
                attributes.append(at)
        elif step.opname in scopes and last is not super:  # `super` is followed by a class, which is not called
            values.append(scopes[step.opname].get(step.argval))
            latest = at
    return values, attributes


def _closure(function: types.FunctionType) -> dict[str, Any]:
    try:
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        return {name: cell.cell_contents for name, cell in cells}
    except ValueError:  # not assigned yet
        raise _EffectError from None


def _loaded(step: dis.Instruction) -> str | None:
    """The local variable that an instruction leaves on top of the stack, if any."""
    return variable_names(step)[-1] if any(kind in step.opname for kind in _LOCAL_LOADS) else None


def _assignments(steps: Sequence[dis.Instruction]) -> Iterator[tuple[str, dis.Instruction | None]]:
    """Each store of a local variable, and the instruction that made the value, if only one can have."""
    for before, step in pairwise(steps):
        if step.opname.startswith(_LOCAL_STORES):
            first, *others = variable_names(step)
            yield first, None if step.is_jump_target else before
            yield from ((name, None) for name in others if "LOAD" not in step.opname)


def _own_containers(code: types.CodeType, steps: Sequence[dis.Instruction]) -> set[str]:
    """The local variables that only hold lists or dicts which the function creates, and so may mutate."""
    made = {(name, bool(source and source.opname in _LITERALS)) for name, source in _assignments(steps)}
    given = {*code.co_freevars, *_parameters(code)}
    return {name for name, _ in made if (name, False) not in made} - given


def _parameters(code: types.CodeType) -> Iterator[str]:
    yield from code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    for part in code.co_consts:
        if isinstance(part, types.CodeType):
            yield from _parameters(part)


def _check_changes(code: types.CodeType, steps: Sequence[dis.Instruction], attributes: list[int]) -> None:
    """Refuse a function that mutates anything but its own local variables, lists and dicts."""
    own, assignments = _own_containers(code, steps), list(_assignments(steps))
    aliases = {name for name, source in assignments if source and source.opname in ("LOAD_ATTR", "LOAD_GLOBAL")}
    for name, source in assignments:
        is_in_place = source and source.opname == "BINARY_OP" and source.argrepr.endswith("=")
        _refuse_if(name in code.co_freevars or (is_in_place and name in aliases))
    for at, step in enumerate(steps):
        _refuse_if(step.opname in _EFFECTS)
        if step.opname == "STORE_SUBSCR":  # only as in `outputs["mean"] = ...`
            container, key = steps[at - 2 : at]
            _refuse_if(key.opname != "LOAD_CONST" or key.is_jump_target or _loaded(container) not in own)
    for at in attributes:
        _refuse_if(steps[at].argval in _MUTATORS and (steps[at].is_jump_target or _loaded(steps[at - 1]) not in own))
