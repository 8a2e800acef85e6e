"""Which state an optimizer keeps for which weight."""

from collections.abc import Callable
from itertools import count

from mirrored.variables import Variable

Key = tuple[Variable | None, str, int]


class Slots:
    """An optimizer's state variables, in the order in which `build` made them.

    When more weights become trainable, `build` runs again and gets back the slots that it made before.
    """

    def __init__(self) -> None:
        self._current: dict[Key, Variable] = {}
        self._earlier: dict[Key, Variable] = {}
        self._from_constructor: dict[Key, Variable] | None = None

    def start_build(self) -> None:
        if self._from_constructor is None:
            self._from_constructor = self._current
        self._earlier |= self._current
        self._current = dict(self._from_constructor)

    def add(self, weight: Variable | None, name: str, make: Callable[[], Variable]) -> Variable:
        key = next(key for repeat in count() if (key := (weight, name, repeat)) not in self._current)
        self._current[key] = self._earlier[key] if key in self._earlier else make()
        return self._current[key]

    def get(self, weight: Variable, name: str) -> Variable:
        return self._current[weight, name, 0]

    def owners(self) -> list[Variable | None]:
        """The weight that each of `variables` is for, or None if it is the optimizer's own."""
        return [weight for weight, _, _ in self._current]

    @property
    def variables(self) -> list[Variable]:
        return list(self._current.values())
