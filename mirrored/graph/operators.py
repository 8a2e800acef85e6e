"""Python's operators, for everything that stands for a tensor."""

from collections.abc import Callable
from typing import Any, Self


def _forward(op: str) -> Callable[[Any, Any], Any]:
    return lambda self, other: self._dispatch(op, self, other)


def _reflected(op: str) -> Callable[[Any, Any], Any]:
    return lambda self, other: self._dispatch(op, other, self)


class Operators:
    """Sends each operator to `_operate`, under the name that it has in `mirrored.ops`."""

    # Makes `array + tensor` ours. Between two of us, the higher priority handles the operator.
    __array_priority__ = 100

    def _operate(self, op: str, *operands: Any) -> Any:
        from mirrored.graph import elementwise, indexing, products  # these import this module

        if op == "get_item":
            return indexing.get_item(*operands)
        return products.matmul(*operands) if op == "matmul" else elementwise.apply(op, *operands)

    def _dispatch(self, op: str, *operands: Any) -> Any:
        ours = (operand for operand in operands if isinstance(operand, Operators))
        return max(ours, key=lambda operand: operand.__array_priority__)._operate(op, *operands)

    __add__, __radd__ = _forward("add"), _reflected("add")
    __sub__, __rsub__ = _forward("subtract"), _reflected("subtract")
    __mul__, __rmul__ = _forward("multiply"), _reflected("multiply")
    __truediv__, __rtruediv__ = _forward("divide"), _reflected("divide")
    __floordiv__, __rfloordiv__ = _forward("floor_divide"), _reflected("floor_divide")
    __mod__, __rmod__ = _forward("mod"), _reflected("mod")
    __pow__, __rpow__ = _forward("power"), _reflected("power")
    __matmul__, __rmatmul__ = _forward("matmul"), _reflected("matmul")
    __and__, __rand__ = _forward("logical_and"), _reflected("logical_and")
    __or__, __ror__ = _forward("logical_or"), _reflected("logical_or")
    __lt__, __le__ = _forward("less"), _forward("less_equal")
    __gt__, __ge__ = _forward("greater"), _forward("greater_equal")
    __getitem__ = _forward("get_item")
    __hash__ = object.__hash__

    def __eq__(self, other: object) -> Any:
        return NotImplemented if _is_foreign(other) else self._dispatch("equal", self, other)

    def __ne__(self, other: object) -> Any:
        return NotImplemented if _is_foreign(other) else self._dispatch("not_equal", self, other)

    def __neg__(self) -> Any:
        return self._operate("negative", self)

    def __pos__(self) -> Self:
        return self

    def __abs__(self) -> Any:
        return self._operate("abs", self)

    def __invert__(self) -> Any:
        return self._operate("logical_not", self)


def _is_foreign(other: object) -> bool:
    """Whether `==` should fall back on Python's own answer, as for `tensor == None`."""
    return not isinstance(other, Operators | int | float | list | tuple) and not hasattr(other, "__array__")
