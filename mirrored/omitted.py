"""Errors that say what to use in place of the names that Keras has and we leave out."""

import re
from collections.abc import Callable, Mapping
from typing import NoReturn


def explain_omitted(module: str, advice: Mapping[str, str]) -> Callable[[str], NoReturn]:
    """A module's `__getattr__`. Each key of `advice` holds names or regular expressions, separated by spaces."""

    def refuse(name: str) -> NoReturn:
        for patterns, alternative in advice.items():
            if any(re.fullmatch(pattern, name) for pattern in patterns.split()):
                raise AttributeError(f"{module}.{name} is not supported. {alternative}")
        raise AttributeError(f"module {module!r} has no attribute {name!r}")

    return refuse
