"""The part of a layer that makes its weights."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from mirrored import constraints, initializers, regularizers
from mirrored.graph import dtypes
from mirrored.graph.trace import tracing
from mirrored.layers.arguments import Arguments, parameters
from mirrored.layers.context import weight_limit
from mirrored.layers.probing import declared_shape
from mirrored.layers.reads import recording_reads
from mirrored.layers.symbolic import is_shape, map_shapes
from mirrored.layers.tracking import Tracker
from mirrored.mixed_precision import Policy
from mirrored.variables import Variable, autocast


def _once(build: Callable[..., None]) -> Callable[..., None]:
    """Make `build` run once and outside any trace, whoever calls it, and remember its shapes."""

    @functools.wraps(build)
    def wrapper(self: "LayerBuilder", *args: Any, **kwargs: Any) -> None:
        if self._building:  # through `super()`
            build(self, *args, **kwargs)
        elif not self.built:
            self._building = True
            try:
                with tracing(None), autocast(None), recording_reads(None):
                    build(self, *args, **kwargs)
            finally:
                self._building = False
            self._build_shapes = dict(zip(parameters(build), args, strict=False), **kwargs)
            self.built = True

    return wrapper


class LayerBuilder(Tracker):
    """Gives a layer `build` and `add_weight`."""

    dtype_policy: Policy
    built = False
    _building = False
    _build_shapes: dict[str, Any] | None = None

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        author = next(base for base in cls.__mro__ if "build" in vars(base))
        if author is cls or not issubclass(author, LayerBuilder):  # its own, or a mixin's
            cls.build = _once(cls.build)  # type: ignore[method-assign]

    @_once
    def build(self, input_shape: Any) -> None:
        """Make the weights. The first call to the layer does this.

        With several tensor arguments, name the parameters after them: `build(self, query_shape, key_shape)`.
        """

    def _build_for(self, arguments: Arguments) -> None:
        self._build_with(arguments.shapes_for(type(self).build, declared_shape))

    def _build_with(self, shapes: dict[str, Any]) -> None:
        """`build`, from shapes that may have been through JSON."""
        self.build(**(parameters(type(self).build) | map_shapes(tuple, shapes)))

    def add_weight(
        self,
        shape: Sequence[int] | None = None,
        initializer: Any = None,
        dtype: Any = None,
        trainable: bool = True,
        autocast: bool = True,
        regularizer: Any = None,
        constraint: Any = None,
        name: str | None = None,
    ) -> Variable:
        """Create and return a weight of this layer. Call it from `build` or `__init__`.

        - `initializer`: a name or a callable. The default is "glorot_uniform" for floats, and "zeros" otherwise.
        - `dtype`: defaults to the layer's `variable_dtype`.
        - `autocast`: whether `call` sees the weight in the layer's compute dtype.
        - `regularizer`, `constraint`: a penalty that is added to the loss, and a projection that follows each update.
        """
        name = name or f"variable_{len(self._declared)}"
        dtype = dtypes.standardize(dtype or self.dtype_policy.variable_dtype)
        if initializer is None:
            initializer = "glorot_uniform" if dtypes.is_float(dtype) else "zeros"
        path = f"{self.name}/{name}"
        sizes = _checked_shape(path, () if shape is None else shape)
        # While a file loads, its values are about to replace these, and untouched zeros cost nothing.
        make = initializers.get(initializer if weight_limit.get() is None else "zeros")
        variable = Variable(make, sizes, dtype, trainable and self.trainable, autocast, name)
        variable.path = path
        variable.regularizer, variable.constraint = regularizers.get(regularizer), constraints.get(constraint)
        self._declared[variable] = trainable
        return variable

    def _configure(self, role: str, initializer: Any, regularizer: Any, constraint: Any) -> None:
        """Set the attributes `<role>_initializer`, `_regularizer` and `_constraint`."""
        setattr(self, f"{role}_initializer", initializers.get(initializer))
        setattr(self, f"{role}_regularizer", regularizers.get(regularizer))
        setattr(self, f"{role}_constraint", constraints.get(constraint))

    def _add_configured(self, role: str, shape: Sequence[int], **options: Any) -> Variable:
        """Add a weight with the options that `_configure` set for `role`. Its name defaults to `role`."""
        for option in ("initializer", "regularizer", "constraint"):
            options.setdefault(option, getattr(self, f"{role}_{option}", None))
        return self.add_weight(shape, name=options.pop("name", role), **options)

    def count_params(self) -> int:
        """The total number of elements in its weights, trainable or not."""
        if not self.built:
            raise ValueError(f"Layer {self.name!r} is not built yet. Call it on an input, or call `build`.")
        return sum(math.prod(weight.shape) for weight in self.weights)


def _checked_shape(path: str, shape: Any) -> tuple[int, ...]:
    if not is_shape(shape) or any(size is None or size < 0 for size in shape):
        raise ValueError(f"Weight {path!r} needs a shape that is a tuple of known sizes, but got {shape!r}.")
    sizes, limit = tuple(map(int, shape)), weight_limit.get()
    if limit is not None and math.prod(sizes) > limit:
        raise ValueError(f"Weight {path!r} would have shape {sizes}, but the file has no array so large.")
    return sizes
