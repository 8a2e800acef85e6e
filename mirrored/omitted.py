"""Errors that say what to use in place of the names that Keras has and we leave out."""

import dis
import re
import sys
from collections.abc import Callable, Mapping
from types import FrameType
from typing import Any, NoReturn, TypeVar

Class = TypeVar("Class", bound=type)

EAGER_LOOPS = "Variables hold the state: write the step with `mirrored.function`, or as the `train_step` of a Model."
KERAS_BACKEND = "Use it from Keras itself, which runs on our devices after `mirrored.set_as_keras_backend()`."
IF_IN_KERAS = "If Keras has it, it runs on our devices after `mirrored.set_as_keras_backend()`."

_advice_by_module: dict[str, Mapping[str, str]] = {}


def explain_omitted(module: str, advice: Mapping[str, str]) -> Callable[[str], Any]:
    """A module's `__getattr__`. Each key of `advice` holds names or regular expressions, separated by spaces.

    `from module import name` gives the advice too. `import module.name` needs a file that calls `refuse_import`.
    """
    _advice_by_module[module] = advice

    def refuse(name: str) -> Any:
        explanation = _explanation(module, name)
        if explanation and _is_importing(sys._getframe().f_back):
            raise ModuleNotFoundError(explanation)
        raise AttributeError(explanation or f"module {module!r} has no attribute {name!r}")

    return refuse


def refuse_import(module: str) -> NoReturn:
    """Fail the import of `module`, with the advice that its package has for that name."""
    package, _, name = module.rpartition(".")
    raise ModuleNotFoundError(_explanation(package, name))  # with its `name` set, Python would discard the message


def _explanation(module: str, name: str) -> str | None:
    for patterns, alternative in _advice_by_module.get(module, {}).items():
        if any(re.fullmatch(pattern, name) for pattern in patterns.split()):
            return f"{module}.{name} is not supported. {alternative}"
    return None


def _is_importing(frame: FrameType | None) -> bool:
    """Whether `frame` is in a `from ... import`, which would hide an AttributeError's message."""
    return frame is not None and frame.f_code.co_code[frame.f_lasti] == dis.opmap["IMPORT_FROM"]


def omits(advice: Mapping[str, str]) -> Callable[[Class], Class]:
    """A class decorator that does the same for attributes. Keys hold plain names, and advice may use `{name}`."""

    def decorate(cls: Class) -> Class:
        for names, alternative in advice.items():
            for name in names.split():
                setattr(cls, name, _Omitted(f"`{name}` is not supported. {alternative.format(name=name)}"))
        return cls

    return decorate


class _Omitted:
    """An attribute that raises with advice. Unlike a property, it lets an instance or a subclass reuse the name."""

    def __init__(self, explanation: str) -> None:
        self._explanation = explanation

    def __get__(self, instance: object, cls: type | None = None) -> NoReturn:
        raise AttributeError(self._explanation)
