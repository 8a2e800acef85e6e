"""Fully connected layers and lookup tables."""

import math
from typing import Any, ClassVar

from mirrored import activations, ops
from mirrored.graph.indexing import take
from mirrored.graph.reductions import require
from mirrored.graph.tensor import Tensor
from mirrored.layers.ids import require_exact
from mirrored.layers.input_spec import InputSpec, known_size
from mirrored.layers.layer import Layer, catalog
from mirrored.layers.masks import with_masks
from mirrored.layers.symbolic import PartialShape
from mirrored.ops.checks import positive
from mirrored.variables import Variable

_ADAPTERS = {"lora_rank": (None, 0), "lora_alpha": (None,), "quantization_config": (None,)}
# These can be applied to the flattened 2-D result, where they fuse into the matmul. Others need the real shape.
_ELEMENTWISE = (activations.relu, activations.gelu, activations.silu, activations.tanh)


class ActivationAttribute:
    """A layer's `activation`, which may be set to whatever the constructor takes: a function, a name or None."""

    def __get__(self, layer: Any, cls: type | None = None) -> Any:
        if layer is not None and "activation" not in vars(layer):
            raise AttributeError(f"{type(layer).__name__} has no `activation` yet.")
        return self if layer is None else vars(layer)["activation"]

    def __set__(self, layer: Any, activation: Any) -> None:
        vars(layer)["activation"] = activations.get(activation)


class Affine(Layer):
    """The options of every layer that has a kernel and a bias."""

    kernel_initializer: Any

    def __init__(
        self,
        use_bias: bool = True,
        kernel_initializer: Any = "glorot_uniform",
        bias_initializer: Any = "zeros",
        kernel_regularizer: Any = None,
        bias_regularizer: Any = None,
        activity_regularizer: Any = None,
        kernel_constraint: Any = None,
        bias_constraint: Any = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(activity_regularizer=activity_regularizer, **kwargs)
        self.use_bias = use_bias
        self._configure("kernel", kernel_initializer, kernel_regularizer, kernel_constraint)
        self._configure("bias", bias_initializer, bias_regularizer, bias_constraint)

    def _add_kernel_and_bias(self, kernel_shape: tuple[int, ...], bias_shape: tuple[int, ...]) -> None:
        self.kernel = self._add_configured("kernel", kernel_shape)
        self.bias: Variable | None = self._add_configured("bias", bias_shape) if self.use_bias else None

    def _project(self, x: Tensor, width: int) -> Tensor:
        """`x @ kernel + bias`, with `x` flattened to rows of `width`, since the compiler fuses 2-D matmuls."""
        kernel = ops.reshape(self.kernel, (width, math.prod(self.kernel.shape) // width))
        y = ops.matmul(ops.reshape(x, (x.size // width, width)), kernel)
        return y if self.bias is None else y + ops.reshape(self.bias, (-1,))


@catalog.add()
class Dense(Affine):
    """A fully connected layer: `activation(inputs @ kernel + bias)`, from `(..., features)` to `(..., units)`.

    `activation` is a name, a function or None. The kernel is `(features, units)`.
    """

    activation = ActivationAttribute()
    supports_masking = True
    _unsupported: ClassVar = _ADAPTERS

    def __init__(self, units: int, activation: Any = None, *args: Any, **kwargs: Any) -> None:
        """The other arguments are `use_bias`, `activity_regularizer`, and options for the kernel and the bias.

        Those are `kernel_initializer`, `kernel_regularizer` and `kernel_constraint`, and the same three for `bias`.
        """
        super().__init__(*args, **kwargs)
        self.units = positive("units", units)
        self.activation = activation
        self.input_spec = InputSpec(min_ndim=2)

    def build(self, input_shape: PartialShape) -> None:
        width = known_size(input_shape, -1)
        self._add_kernel_and_bias((width, self.units), (self.units,))
        self.input_spec = InputSpec(min_ndim=2, axes={-1: width})

    def call(self, inputs: Tensor) -> Tensor:
        rows, shape = self._project(inputs, inputs.shape[-1]), (*inputs.shape[:-1], self.units)
        if self.activation in _ELEMENTWISE:
            return ops.reshape(self.activation(rows), shape)
        return self.activation(ops.reshape(rows, shape))


@catalog.add()
class Embedding(Layer):
    """Looks up a trainable vector for each token: `(...)` integers become `(..., output_dim)`.

    Tokens must lie between 0 and `input_dim - 1`. With `mask_zero`, token 0 is padding, which later layers see as
    masked. `weights` is an initial table of shape `(input_dim, output_dim)`.
    """

    _unsupported: ClassVar = _ADAPTERS
    _not_in_config = ("weights",)
    embeddings_initializer: Any

    def __init__(
        self,
        input_dim: int,
        output_dim: int,
        embeddings_initializer: Any = "uniform",
        embeddings_regularizer: Any = None,
        embeddings_constraint: Any = None,
        mask_zero: bool = False,
        weights: Any = None,
        **kwargs: Any,
    ) -> None:
        kwargs.pop("input_length", None)  # Keras 2's hint, which changes no result
        super().__init__(**kwargs)
        self.autocast = False
        self.input_dim = positive("input_dim", input_dim)
        self.output_dim = positive("output_dim", output_dim)
        self._configure("embeddings", embeddings_initializer, embeddings_regularizer, embeddings_constraint)
        self.supports_masking = self.mask_zero = mask_zero
        if weights is not None:
            self.build()
            self.set_weights(weights if isinstance(weights, list) and len(weights) == 1 else [weights])

    @property
    def _largest_id(self) -> float:  # type: ignore[override]
        return self.input_dim - 1

    def build(self, input_shape: PartialShape | None = None) -> None:
        self.embeddings = self._add_configured("embeddings", (self.input_dim, self.output_dim))

    def call(self, inputs: Tensor) -> Tensor:
        # Rounding the table first would cost a pass over all of it, and sum its gradient in half precision.
        table = self.embeddings.value
        require_exact(inputs, self)
        message = f"Layer {self.name!r} got token {{value}}, outside its range of 0 to {self.input_dim - 1}."
        require((inputs >= 0) & (inputs < self.input_dim), inputs, f"{message} Raise `input_dim`.")
        return ops.cast(take(table, inputs, checked=True), self.compute_dtype)

    def compute_mask(self, inputs: Any, mask: Any = None) -> Any:
        return ops.not_equal(inputs, 0) if self.mask_zero else None


@catalog.add()
class ReversibleEmbedding(Embedding):
    """An `Embedding` that can also map vectors back to a logit for each token, as a language model's head does.

    That uses the same table or, with `tie_weights=False`, a second one, in `reverse_dtype`. `logit_soft_cap` bounds the
    logits by `cap * tanh(logits / cap)`.
    """

    def __init__(
        self,
        input_dim: int,
        output_dim: int,
        tie_weights: bool = True,
        embeddings_initializer: Any = "uniform",
        embeddings_regularizer: Any = None,
        embeddings_constraint: Any = None,
        mask_zero: bool = False,
        reverse_dtype: Any = None,
        logit_soft_cap: float | None = None,
        **kwargs: Any,
    ) -> None:
        self.tie_weights, self.reverse_dtype, self.logit_soft_cap = tie_weights, reverse_dtype, logit_soft_cap
        options = embeddings_initializer, embeddings_regularizer, embeddings_constraint, mask_zero
        super().__init__(input_dim, output_dim, *options, **kwargs)
        self.supports_masking = False  # `call` masks its own results, since only it knows the direction

    def build(self, input_shape: PartialShape | None = None) -> None:
        super().build(input_shape)
        if not self.tie_weights:
            shape = (self.output_dim, self.input_dim)
            self.reverse_embeddings = self.add_weight(shape, self.embeddings_initializer, name="reverse_embeddings")

    def call(self, inputs: Tensor, reverse: bool = False) -> Tensor:
        """Embed tokens or, with `reverse`, map `(..., output_dim)` vectors to `(..., input_dim)` logits."""
        if not reverse:
            return with_masks(super().call(inputs), super().compute_mask(inputs))
        dtype = self.reverse_dtype or self.compute_dtype
        table = ops.cast(self.embeddings if self.tie_weights else self.reverse_embeddings, dtype)
        logits = ops.einsum("...d,td->...t" if self.tie_weights else "...d,dt->...t", ops.cast(inputs, dtype), table)
        return logits if self.logit_soft_cap is None else ops.tanh(logits / self.logit_soft_cap) * self.logit_soft_cap

    def compute_mask(self, inputs: Any, mask: Any = None) -> Any:
        return None
