"""An op that was applied to symbolic tensors."""

from collections.abc import Callable
from typing import Any

from mirrored.layers.context import blaming
from mirrored.layers.layer import Layer, catalog
from mirrored.naming import unique_name
from mirrored.ops.dispatch import OPERATIONS


@catalog.add()
class Operation(Layer):
    """A function of `mirrored.ops`, or its name, in a functional graph. `model.layers` leaves it out."""

    built = True

    def __init__(self, function: Callable[..., Any] | str, name: str | None = None) -> None:
        if not isinstance(function, str):
            matches = (k for k, op in OPERATIONS.items() if function in (op, getattr(op, "__wrapped__", op)))
            function = next(matches, function.__name__)
        if function not in OPERATIONS:
            raise ValueError(f"Unknown operation {function!r}: it is not in `mirrored.ops`.")
        super().__init__(name=name or unique_name(function))
        self.function = function

    def _run(self, /, *args: Any, **kwargs: Any) -> Any:
        with blaming(self, args[:1]):
            return OPERATIONS[self.function](*args, **kwargs)

    def get_config(self) -> dict[str, Any]:
        return {"name": self.name, "function": self.function}
