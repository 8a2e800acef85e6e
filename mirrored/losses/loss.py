"""What every loss shares: precision, weights, masks and the reduction."""

from collections.abc import Callable
from typing import Any, Self

from mirrored import ops, tree
from mirrored.graph.tensor import Tensor
from mirrored.graph.trace import current_trace
from mirrored.losses.alignment import (
    as_float,
    is_built_in,
    joint_mask,
    joint_weights,
    match_ranks,
    wide_dtype,
)
from mirrored.naming import snake_case
from mirrored.ops.checks import one_of
from mirrored.serialization import Catalog, Configurable, serialize
from mirrored.variables import autocast

catalog: Catalog[Any] = Catalog("loss")

_REDUCTIONS = ("sum_over_batch_size", "mean", "mean_with_sample_weight", "sum", "none", None)


class Loss(Configurable):
    """Base class of losses. Subclass it and define `call(y_true, y_pred)`.

    Calling a loss as `loss(y_true, y_pred, sample_weight=None)` weights the values from `call`, and reduces them by
    `reduction`:

    - "sum_over_batch_size" or "mean": their sum over their count, which leaves out masked steps but ignores the
      weights.
    - "mean_with_sample_weight": their sum over the sum of the weights.
    - "sum": their sum.
    - "none" or None: no reduction.

    It computes in `dtype`, but never in less than float32.
    """

    def __init__(
        self, name: str | None = None, reduction: str | None = "sum_over_batch_size", dtype: Any = None
    ) -> None:
        one_of("reduction", reduction, _REDUCTIONS)
        self.name = name or snake_case(type(self).__name__)
        self.reduction = reduction
        self.dtype = wide_dtype(dtype)

    def call(self, y_true: Any, y_pred: Any) -> Any:
        """Return the loss of each sample, or of each step of each sample, computed with `mirrored.ops`."""
        raise NotImplementedError(f"{type(self).__name__} must define `call(y_true, y_pred)`.")

    def __call__(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> Tensor:
        with autocast(None):
            if not (isinstance(y_true, Tensor) and is_built_in(self)):
                y_true = _as_floats(y_true, self.dtype)
            y_pred = _as_floats(y_pred, self.dtype)
            values = as_float(self._call_aligned(y_true, y_pred, sample_weight), self.dtype)
            return _reduce(values, sample_weight, joint_mask(y_pred, values), self.reduction)

    def _call_aligned(self, y_true: Any, y_pred: Any, sample_weight: Any) -> Any:
        if not isinstance(y_true, Tensor) or not isinstance(y_pred, Tensor):
            return self.call(y_true, y_pred)
        trace = current_trace()
        start = len(trace.nodes) if trace else 0
        values = self.call(*match_ranks(y_true, y_pred, sample_weight))
        if trace and {y_true.ndim, y_pred.ndim} == {1, 2}:
            # A `call` that lines up (n,) and (n, 1) by itself must get them as they came.
            n = len(y_pred)
            crossed = (node for node in trace.nodes[start:] if any(y.shape == (n, n) for y in node.outputs))
            if n > 1 and any({x.shape for x in node.inputs} >= {(n,), (n, 1)} for node in crossed):
                return self.call(y_true, y_pred)
        return values

    def get_config(self) -> dict[str, Any]:
        config = super().get_config()
        if self.dtype == "float32":
            config.pop("dtype", None)  # a subclass's constructor need not take it
        return config

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        if config.get("reduction") == "auto":  # Keras 2's name for the default
            config = {**config, "reduction": "sum_over_batch_size"}
        return cls(**config)


@catalog.add()
class LossFunctionWrapper(Loss):
    """A loss made of `fn(y_true, y_pred, **kwargs)`."""

    def __init__(
        self,
        fn: Any,
        reduction: str | None = "sum_over_batch_size",
        name: str | None = None,
        dtype: Any = None,
        **kwargs: Any,
    ) -> None:
        self.fn: Callable[..., Any] = catalog.get(fn)
        super().__init__(name or getattr(self.fn, "__name__", None), reduction, dtype)
        self._fn_kwargs = kwargs
        vars(self).update(kwargs)

    def call(self, y_true: Any, y_pred: Any) -> Any:
        return self.fn(y_true, y_pred, **current_options(self))

    def get_config(self) -> dict[str, Any]:
        options = current_options(self) if type(self) is LossFunctionWrapper else {}
        return super().get_config() | serialize(options)

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        if cls is not LossFunctionWrapper:  # Keras 2 also names the function of a built-in loss
            config = {key: value for key, value in config.items() if key != "fn"}
        return super().from_config(config)


def current_options(wrapper: Any) -> dict[str, Any]:
    """The keyword arguments of a wrapped function. Each is also an attribute, which may have been set since."""
    return {name: getattr(wrapper, name) for name in wrapper._fn_kwargs}


def _as_floats(y: Any, dtype: str) -> Any:
    """Cast to floats. A nest of tensors stays a nest, but nested lists of numbers become one tensor."""
    if y is None:
        return None
    if isinstance(y, dict) or any(isinstance(leaf, Tensor) for leaf in tree.flatten(y)):
        return tree.map_structure(lambda leaf: as_float(leaf, dtype), y)
    return as_float(y, dtype)


def _reduce(values: Tensor, sample_weight: Any, mask: Tensor | None, reduction: str | None) -> Tensor:
    weights = joint_weights(values, sample_weight, mask)
    weighted = values if weights is None else values * weights
    if reduction in ("none", None):
        return weighted
    total = ops.sum(weighted)
    if reduction == "sum":
        return total
    if reduction == "mean_with_sample_weight" and weights is not None:
        return ops.divide_no_nan(total, ops.sum(weights))
    if mask is None:
        return total / max(weighted.size, 1)
    unmasked = ops.sum(ops.cast(mask, total.dtype)) * (weighted.size // max(mask.size, 1))
    return total / ops.maximum(unmasked, 1)
