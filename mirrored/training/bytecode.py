"""Reading from a function's bytecode which variables and attributes it uses."""

import dis
import functools
import inspect
import types
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

_VARIABLE_OPS = {*dis.haslocal, *dis.hasfree, dis.opmap["LOAD_GLOBAL"], dis.opmap["STORE_GLOBAL"]}


@functools.lru_cache(maxsize=1024)
def global_names(code: types.CodeType) -> list[str]:
    return list(dict.fromkeys(step.argval for step in instructions(code) if step.opname == "LOAD_GLOBAL"))


def first_parameter(function: Any) -> str:
    """The name of a function's first parameter, or "" if it is not known."""
    code = _code_of(function)
    return code.co_varnames[0] if code and code.co_argcount else ""


def attributes_read(function: Any, name: str, cls: type) -> list[str] | None:
    """The attributes that a function or code object reads of its variable `name`, an instance of `cls`.

    They include what the methods and properties among them read. None if the instance is used in any other way.
    """
    found: dict[str, None] = {}
    pending = [(function, name)]
    while pending:
        function, name = pending.pop()
        code = _code_of(function)
        if not code or not name or (names := _attributes_of(code, name)) is None:
            return None
        for attribute in (each for each in names if each not in found):
            member = getattr(cls, attribute, None)
            member = member.fget if isinstance(member, property) else member
            if hasattr(member, "__get__"):
                pending.append((member, first_parameter(member)))
            found[attribute] = None
    return list(found)


def _code_of(function: Any) -> types.CodeType | None:
    if isinstance(function, types.CodeType):
        return function
    return getattr(inspect.unwrap(function), "__code__", None)


@functools.lru_cache(maxsize=1024)
def _attributes_of(code: types.CodeType, name: str) -> list[str] | None:
    """None unless every use of the variable is `name.attribute`."""
    if "super" in code.co_names or name not in (*code.co_varnames, *code.co_freevars, *global_names(code)):
        return None
    names = []
    for step, following in pairwise(instructions(code)):
        variables = variable_names(step)
        if step.opcode not in _VARIABLE_OPS or name not in variables or step.opname in ("MAKE_CELL", "LOAD_CLOSURE"):
            continue
        if "LOAD" not in step.opname or name in variables[:-1] or following.opname not in ("LOAD_ATTR", "LOAD_METHOD"):
            return None
        names.append(following.argval)
    return list(dict.fromkeys(names))


def variable_names(step: dis.Instruction) -> tuple[str, ...]:
    """The variables that an instruction loads or stores. From Python 3.13, some handle two at once."""
    return step.argval if isinstance(step.argval, tuple) else (step.argval,)


def instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    """The instructions of a code object, and of the functions that are defined in it."""
    yield from (step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG")
    for part in code.co_consts:
        if isinstance(part, types.CodeType):
            yield from instructions(part)
