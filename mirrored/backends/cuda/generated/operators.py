"""The elementwise primitives in CUDA C++."""

import math

from mirrored.compiler.fused_kernels import Expression
from mirrored.graph import dtypes

_FUNCTIONS = (
    "ceil cos expm1 floor floor_divide log log1p maximum minimum mod power relu rsqrt sigmoid sign sin sqrt tanh "
    "uniform"
)
_OPERATORS = {
    "add": "+",
    "subtract": "-",
    "multiply": "*",
    "divide": "/",
    "equal": "==",
    "not_equal": "!=",
    "less": "<",
    "less_equal": "<=",
    "greater": ">",
    "greater_equal": ">=",
    "logical_and": "&&",
    "logical_or": "||",
}
EXPRESSIONS = {
    **{name: name + "({all})" for name in _FUNCTIONS.split()},
    **{name: f"{{0}} {symbol} {{1}}" for name, symbol in _OPERATORS.items()},
    "isfinite": "{0} - {0} == 0",  # also for integers
    "abs": "{0} < 0 ? -{0} : {0}",
    "arctan2": "atan2({0}, {1})",
    "cast": "{0}",
    "erf": "quick_erf({0})",
    "exp": "quick_exp({0})",
    "logical_not": "!{0}",
    "negative": "-{0}",
    "round": "rint({0})",
    "where": "{0} ? {1} : {2}",
}
# A 16-bit float that goes through these needs no rounding afterwards.
_EXACT = {"abs", "ceil", "floor", "maximum", "minimum", "negative", "relu", "round", "sign", "where"}


def source_of(expression: Expression, args: list[str]) -> str:
    return EXPRESSIONS[expression.op].format(*args, all=", ".join(args))


def needs_rounding(expression: Expression, expressions: tuple[Expression, ...]) -> bool:
    unchanged = expression.op == "cast" and expressions[expression.args[0]].dtype == expression.dtype
    return expression.dtype in dtypes.HALF_PRECISION and expression.op not in _EXACT and not unchanged


def identity(expression: Expression) -> str:
    """The identity element of a reduction, in C++."""
    value = dtypes.reduction_identity(expression.op, expression.dtype)
    if math.isinf(value):
        return "infinity()" if value > 0 else "-infinity()"
    return f"{value + 1}ll - 1" if value < 0 else str(value)  # the lowest integer has no literal
