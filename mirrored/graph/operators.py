"""Python's operators and the commonest methods of an array, for everything that stands for a tensor."""

from collections.abc import Callable
from inspect import Parameter, Signature
from typing import Any, Self

import numpy as np

from mirrored.omitted import omits

# What each operator computes. `methods.py` and `mirrored.ops`, which import this module, fill it in.
METHODS: dict[str, Callable[..., Any]] = {}


def _forward(op: str) -> Callable[[Any, Any], Any]:
    return lambda self, other: NotImplemented if _is_keras_symbol(other) else self._dispatch(op, self, other)


def _reflected(op: str) -> Callable[[Any, Any], Any]:
    return lambda self, other: self._dispatch(op, other, self)


def _method(op: str, summary: str, **defaults: Any) -> Callable[..., Any]:
    """The function `op` of `mirrored.ops` as a method, with these parameters."""
    names = {"self": Parameter.empty, **defaults}
    signature = Signature([Parameter(name, Parameter.POSITIONAL_OR_KEYWORD, default=names[name]) for name in names])

    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        if "out" in kwargs:  # `np.mean(x)` and the like call this method, and should still return arrays
            return getattr(np.asarray(self), op)(*args, **kwargs)
        arguments = signature.bind(self, *args, **kwargs)
        arguments.apply_defaults()
        return self._operate(op, *arguments.args)

    method.__name__, method.__doc__, vars(method)["__signature__"] = op, summary, signature
    return method


def _reduction(op: str, summary: str) -> Callable[..., Any]:
    return _method(op, f"{summary}, along `axis` or over all axes.", axis=None, keepdims=False)


# `np.transpose` would hand its work to a method of that name, and then give a tensor in place of an array.
@omits(
    {
        "transpose": "Use `x.T` or `ops.transpose(x)`.",
        "_id": "`tf.GradientTape` asks for it, but cannot follow mirrored's tensors. Use `mirrored.GradientTape`.",
    }
)
class Operators:
    """Sends each operator to `_operate`, under the name that it has in `mirrored.ops`."""

    # NumPy then leaves `array + tensor` to us. Of two `Operators`, the higher priority handles the operator.
    __array_priority__ = 100

    def _operate(self, op: str, *operands: Any) -> Any:
        return METHODS[op](*operands)

    @property
    def T(self) -> Any:
        """The transpose, with the axes in reverse order."""
        return self._operate("transpose", self)

    def astype(self, dtype: Any) -> Any:
        """The values, cast to `dtype`."""
        return self._operate("cast", self, dtype)

    def reshape(self, *shape: Any) -> Any:
        """The same values in a new shape, given as one tuple or as separate sizes. One size may be -1."""
        return self._operate("reshape", self, shape[0] if len(shape) == 1 and hasattr(shape[0], "__iter__") else shape)

    def flatten(self) -> Any:
        """All the elements along one axis."""
        return self.reshape(-1)

    sum = _reduction("sum", "The sum")
    prod = _reduction("prod", "The product")
    mean = _reduction("mean", "The mean")
    var = _reduction("var", "The biased variance")
    std = _reduction("std", "The square root of the biased variance")
    max = _reduction("max", "The greatest value")
    min = _reduction("min", "The least value")
    argmax = _reduction("argmax", "The index of the first greatest value")
    argmin = _reduction("argmin", "The index of the first least value")
    all = _reduction("all", "Whether every value is true")
    any = _reduction("any", "Whether some value is true")
    cumsum = _method("cumsum", "The running sum along `axis`, or of the flattened values.", axis=None)
    round = _method("round", "Rounded to so many decimals, with halves to even.", decimals=0)

    def clip(self, min: Any = None, max: Any = None, **numpy_options: Any) -> Any:
        """The values, clipped to lie between `min` and `max`. Either bound may be None."""
        if numpy_options:
            return np.asarray(self).clip(min, max, **numpy_options)
        raised = self if min is None else self._dispatch("maximum", self, min)
        return raised if max is None else raised._dispatch("minimum", raised, max)

    def _dispatch(self, op: str, *operands: Any) -> Any:
        handler = self
        for operand in operands:
            if isinstance(operand, Operators) and operand.__array_priority__ > handler.__array_priority__:
                handler = operand
        return handler._operate(op, *operands)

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


def _is_keras_symbol(other: object) -> bool:
    """Whether it is a symbolic tensor of Keras itself, whose own operator must add it to Keras's graph."""
    return type(other).__name__ == "KerasTensor" and not isinstance(other, Operators)


def _is_foreign(other: object) -> bool:
    """Whether `other` is no array or number, so that `==` should give Python's own answer, as for `tensor == None`."""
    return not isinstance(other, Operators | int | float | list | tuple) and not hasattr(other, "__array__")
