"""Errors for the losses, metrics, optimizers and callbacks that Keras has and we leave out."""

from collections.abc import Callable, Mapping
from typing import NoReturn


def explain_omitted(module: str, advice: Mapping[str, str]) -> Callable[[str], NoReturn]:
    """A module's `__getattr__`. Each key of `advice` holds names, separated by spaces."""

    def refuse(name: str) -> NoReturn:
        for names, alternative in advice.items():
            if name in names.split():
                raise AttributeError(f"{module}.{name} is not supported. {alternative}")
        raise AttributeError(f"module {module!r} has no attribute {name!r}")

    return refuse
