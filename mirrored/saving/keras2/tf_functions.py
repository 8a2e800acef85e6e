"""TensorFlow's functions in terms of `mirrored.ops`. A file only ever picks a rule from this table.

A rule takes `op` and TensorFlow's arguments. `op(name, *args, **kwargs)` adds one of our ops to the graph, and
`op(layer_class, inputs, **options)` a layer.
"""

from collections.abc import Callable
from itertools import accumulate
from typing import Any

from mirrored.saving.keras2.tf_layers import DepthToSpace

Op = Callable[..., Any]
Rule = Callable[..., Any]

_UNARY = (
    "abs ceil cos cosh erf exp expm1 floor log log1p log_sigmoid logical_not negative reciprocal round rsqrt sign sin "
    "sinh sqrt square tan tanh sigmoid softplus softsign relu relu6 elu selu silu stop_gradient acos:arccos "
    "asin:arcsin atan:arctan atanh:arctanh is_nan:isnan is_inf:isinf is_finite:isfinite swish:silu"
)
_BINARY = (
    "add subtract multiply divide divide_no_nan maximum minimum equal not_equal greater greater_equal less less_equal "
    "logical_and logical_or logical_xor mod truediv:divide realdiv:divide pow:power floormod:mod floordiv:floor_divide "
    "floor_div:floor_divide eq:equal ne:not_equal atan2:arctan2"
)
_REDUCTIONS = "sum mean max min prod any all logsumexp std variance:var"


def is_tensor(value: Any) -> bool:
    return isinstance(value, dict) and value.get("class_name") == "__keras_tensor__"


def _names(table: str) -> list[tuple[str, str]]:
    """TensorFlow's name and ours, which follows a colon where it differs."""
    return [(word.partition(":")[0], word.rpartition(":")[2]) for word in table.split()]


def _unary(ours: str) -> Rule:
    return lambda op, x: op(ours, x)


def _binary(ours: str) -> Rule:
    return lambda op, x, y, incompatible_shape_error=True: op(ours, x, y)


def _reduction(ours: str) -> Rule:
    return lambda op, x, axis=None, keepdims=False: op(ours, x, axis=axis, keepdims=bool(keepdims))


def _matmul(op: Op, a: Any, b: Any, transpose_a: bool = False, transpose_b: bool = False, **more: Any) -> Any:
    flipped = transpose_a or more.pop("adjoint_a", False), transpose_b or more.pop("adjoint_b", False)
    if any(more.values()):
        raise TypeError(f"the options {sorted(more)} are not supported")
    return op("matmul", *(op("swapaxes", x, -1, -2) if flip else x for x, flip in zip((a, b), flipped, strict=True)))


def _depth_to_space(op: Op, x: Any, block_size: int, data_format: str = "NHWC") -> Any:
    if data_format != "NHWC":
        raise TypeError("channels must come last")
    return op(DepthToSpace, x, block_size=block_size)


def _split(op: Op, x: Any, num_or_size_splits: Any, axis: int = 0, num: int | None = None) -> Any:
    if isinstance(sizes := num_or_size_splits, int):
        return op("split", x, sizes, axis)
    rest = sizes.index(-1) if -1 in sizes else len(sizes) - 1  # the cuts after it count from the end
    from_end = [-total for total in accumulate(reversed(sizes[rest + 1 :]))]
    return op("split", x, [*accumulate(sizes[:rest]), *reversed(from_end)], axis)


def _get_item(op: Op, x: Any, slice_spec: Any, var: None = None) -> Any:
    def index(part: Any) -> Any:
        is_slice = isinstance(part, dict) and "start" in part
        return {"class_name": "__slice__", "config": part} if is_slice else part

    parts = slice_spec if isinstance(slice_spec, list) else [slice_spec]
    return op("get_item", x, {"class_name": "__tuple__", "config": {"value": [index(part) for part in parts]}})


def _slice(op: Op, x: Any, begin: list[int], size: list[int]) -> Any:
    bounds = zip(begin, size, strict=True)
    return _get_item(op, x, [{"start": i, "stop": None if n == -1 else i + n, "step": None} for i, n in bounds])


def _pool(ours: str) -> Rule:
    def rule(op: Op, x: Any, ksize: Any, strides: Any, padding: str, data_format: str = "NHWC") -> Any:
        if data_format.startswith("NC"):
            raise TypeError("channels must come last")
        return op(ours, x, _spatial(ksize), _spatial(strides), padding.lower(), "channels_last")

    return rule


def _spatial(sizes: Any) -> Any:
    """TensorFlow's sizes may include a 1 for the batch and one for the channels."""
    return sizes[1:-1] if isinstance(sizes, list) and len(sizes) > 2 and sizes[0] == sizes[-1] == 1 else sizes


def _pad(op: Op, x: Any, paddings: Any, mode: str = "CONSTANT", constant_values: Any = 0) -> Any:
    mode = mode.lower()
    return op("pad", x, paddings, mode, constant_values if mode == "constant" else None)


def _add_n(op: Op, inputs: list[Any]) -> Any:
    return op("sum", op("stack", inputs, -1), axis=-1)


def _norm(op: Op, x: Any, ord: Any = "euclidean", axis: Any = None, keepdims: bool | None = None) -> Any:
    if ord == "euclidean":
        return op("sqrt", op("sum", op("square", x), axis=axis, keepdims=bool(keepdims)))
    return op("norm", x, ord, axis, bool(keepdims))


def _cumsum(op: Op, x: Any, axis: int = 0, exclusive: bool = False, reverse: bool = False) -> Any:
    if exclusive or reverse:
        raise TypeError("`exclusive` and `reverse` are not supported")
    return op("cumsum", x, axis)


def _one_hot(op: Op, x: Any, depth: int, on_value: Any = None, off_value: Any = None, **more: Any) -> Any:
    if on_value not in (None, 1) or off_value not in (None, 0):
        raise TypeError("values other than 0 and 1 are not supported")
    return op("one_hot", x, depth, **{key: value for key, value in more.items() if value is not None})


def _gather(op: Op, x: Any, indices: Any, axis: int | None = None, batch_dims: int = 0, **hints: Any) -> Any:
    if batch_dims:
        raise TypeError("`batch_dims` is not supported")
    return op("take", x, indices, axis or 0)


def _bias_add(op: Op, x: Any, bias: Any, data_format: str | None = None) -> Any:
    if (data_format or "").startswith("NC"):
        raise TypeError("channels must come last")
    return op("add", x, bias)


RULES: dict[str, Rule] = {
    **{theirs: _unary(ours) for theirs, ours in _names(_UNARY)},
    **{theirs: _binary(ours) for theirs, ours in _names(_BINARY)},
    **{f"reduce_{theirs}": _reduction(ours) for theirs, ours in _names(_REDUCTIONS)},
    **{f"max_pool{rank}": _pool("max_pool") for rank in ("", "1d", "2d")},
    **{f"avg_pool{rank}": _pool("average_pool") for rank in ("", "1d", "2d")},
    "add_n": _add_n,
    "argmax": lambda op, x, axis=None, output_type=None: op("argmax", x, axis or 0),
    "argmin": lambda op, x, axis=None, output_type=None: op("argmin", x, axis or 0),
    "bias_add": _bias_add,
    "broadcast_to": lambda op, x, shape: op("broadcast_to", x, shape),
    "cast": lambda op, x, dtype: op("cast", x, dtype),
    "clip_by_value": lambda op, x, clip_value_min, clip_value_max: op("clip", x, clip_value_min, clip_value_max),
    "concat": lambda op, values, axis: op("concatenate", values, axis),
    "convert_to_tensor": lambda op, x, dtype=None, dtype_hint=None: op("convert_to_tensor", x, dtype),
    "cumsum": _cumsum,
    "depth_to_space": _depth_to_space,
    "einsum": lambda op, equation, *operands: op("einsum", equation, *operands),
    "expand_dims": lambda op, x, axis: op("expand_dims", x, axis),
    "gather": _gather,
    "gelu": lambda op, x, approximate=False: op("gelu", x, approximate),
    "getitem": _get_item,
    "identity": lambda op, x: op("convert_to_tensor", x),
    "l2_normalize": lambda op, x, axis=None, epsilon=1e-12: op("normalize", x, axis, 2, epsilon**0.5),
    "leaky_relu": lambda op, x, alpha=0.2: op("leaky_relu", x, alpha),
    "log_softmax": lambda op, x, axis=None: op("log_softmax", x, -1 if axis is None else axis),
    "matmul": _matmul,
    "norm": _norm,
    "one_hot": _one_hot,
    "ones_like": lambda op, x, dtype=None: op("ones_like", x, dtype),
    "pad": _pad,
    "repeat": lambda op, x, repeats, axis=None: op("repeat", x, repeats, axis),
    "reshape": lambda op, x, shape: op("reshape", x, shape),
    "resize": lambda op, x, size, method="bilinear", antialias=False: op(
        "resize", x, size, method, antialias, data_format="channels_last"
    ),
    "reverse": lambda op, x, axis: op("flip", x, axis),
    "rgb_to_grayscale": lambda op, x: op("rgb_to_grayscale", x, "channels_last"),
    "roll": lambda op, x, shift, axis: op("roll", x, shift, axis),
    "slice": _slice,
    "softmax": lambda op, x, axis=None: op("softmax", x, -1 if axis is None else axis),
    "split": _split,
    "squared_difference": lambda op, x, y: op("square", op("subtract", x, y)),
    "squeeze": lambda op, x, axis=None: op("squeeze", x, axis),
    "stack": lambda op, values, axis=0: op("stack", values, axis),
    "tensordot": lambda op, a, b, axes: op("tensordot", a, b, axes),
    "tile": lambda op, x, multiples: op("tile", x, multiples),
    "transpose": lambda op, x, perm=None, conjugate=False: op("transpose", x, perm),
    "unstack": lambda op, x, num=None, axis=0: op("unstack", x, num, axis),
    "where": lambda op, condition, x, y: op("where", condition, x, y),
    "zeros_like": lambda op, x, dtype=None: op("zeros_like", x, dtype),
}
_MODULES = ("", "math", "nn", "linalg", "image", "__operators__")
# TensorFlow 1's functions of these names compute something else.
_CHANGED_IN_VERSION_2 = ("compat.v1.image.resize", "compat.v1.where")


def rule_for(function: str) -> Rule | None:
    """For a name as a `TFOpLambda` has it, such as "math.reduce_mean"."""
    module, _, name = function.removeprefix("compat.v1.").rpartition(".")
    return RULES.get(name) if module in _MODULES and function not in _CHANGED_IN_VERSION_2 else None
