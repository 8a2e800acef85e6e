"""Python's operators and the commonest methods of an array, for everything that stands for a tensor."""

from collections.abc import Callable
from typing import Any, Self

from mirrored.omitted import omits

# What each operator computes. `methods.py` fills this in, since the primitives are defined above the tensors.
METHODS: dict[str, Callable[..., Any]] = {}


def _forward(op: str) -> Callable[[Any, Any], Any]:
    return lambda self, other: self._dispatch(op, self, other)


def _reflected(op: str) -> Callable[[Any, Any], Any]:
    return lambda self, other: self._dispatch(op, other, self)


# NumPy's functions would hand their work to methods of these names, and then give tensors in place of arrays.
@omits({"all any argmax argmin clip cumsum max mean min prod round std sum transpose var": "Use `ops.{name}(x)`."})
class Operators:
    """Sends each operator to `_operate`, under the name that it has in `mirrored.ops`."""

    # Makes `array + tensor` ours. Between two of us, the higher priority handles the operator.
    __array_priority__ = 100

    def _operate(self, op: str, *operands: Any) -> Any:
        return METHODS[op](*operands)

    @property
    def T(self) -> Any:
        """The axes in reverse order."""
        return self._operate("transpose", self)

    def astype(self, dtype: Any) -> Any:
        """The values as `dtype`."""
        return self._operate("cast", self, dtype)

    def reshape(self, *shape: Any) -> Any:
        """The sizes come one by one, or as one tuple."""
        return self._operate("reshape", self, shape[0] if len(shape) == 1 and hasattr(shape[0], "__iter__") else shape)

    def flatten(self) -> Any:
        """All the elements along one axis."""
        return self.reshape(-1)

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
