"""The elementwise primitives in CUDA C++."""

import math

from mirrored.compiler.formula import Term
from mirrored.graph import dtypes

_FUNCTIONS = (
    "ceil cos erf exp expm1 floor floor_divide log log1p maximum minimum mod power rsqrt sign sin sqrt tanh uniform"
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
    "logical_not": "!{0}",
    "negative": "-{0}",
    "relu": "{0} < 0 ? 0 : {0}",
    "round": "rint({0})",
    "sigmoid": "1 / (1 + exp(-{0}))",
    "where": "{0} ? {1} : {2}",
}
# A half that goes through these needs no rounding afterwards.
_EXACT = {"abs", "ceil", "floor", "maximum", "minimum", "negative", "relu", "round", "sign", "where"}


def expression(term: Term, args: list[str]) -> str:
    return EXPRESSIONS[term.op].format(*args, all=", ".join(args))


def needs_rounding(term: Term, terms: tuple[Term, ...]) -> bool:
    unchanged = term.op == "cast" and terms[term.args[0]].dtype == term.dtype
    return term.dtype in dtypes.HALVES and term.op not in _EXACT and not unchanged


def identity(term: Term) -> str:
    """What a reduction starts from."""
    value = dtypes.reduction_identity(term.op, term.dtype)
    if math.isinf(value):
        return "infinity()" if value > 0 else "-infinity()"
    return f"{value + 1}ll - 1" if value < 0 else str(value)  # the lowest integer has no literal
