"""A dense layer in any number of dimensions."""

import re
from collections.abc import Sequence
from typing import Any, ClassVar

from mirrored import initializers, ops
from mirrored.graph.tensor import Tensor
from mirrored.layers.dense import ActivationAttribute, Affine, Dense
from mirrored.layers.input_spec import InputSpec
from mirrored.layers.layer import catalog
from mirrored.layers.symbolic import PartialShape

_TERM = r"(\.\.\.[a-zA-Z]+|[a-zA-Z]+(?:\.\.\.)?)"
_EQUATION = re.compile(rf"{_TERM},([a-zA-Z]+)->{_TERM}")


@catalog.add()
class EinsumDense(Affine):
    """A dense layer for any contraction: `activation(einsum(equation, inputs, kernel) + bias)`.

    `equation` is like "abc,cd->abd". `output_shape` leaves out the batch and the axes of an ellipsis, and may have None
    where the input decides. `bias_axes` lists the output letters that the bias spans; without it there is no bias.
    """

    activation = ActivationAttribute()
    _unsupported: ClassVar = Dense._unsupported
    _not_in_config = ("use_bias",)

    def __init__(
        self,
        equation: str,
        output_shape: int | Sequence[int | None],
        activation: Any = None,
        bias_axes: str | None = None,
        kernel_initializer: Any = "glorot_uniform",
        bias_initializer: Any = "zeros",
        kernel_regularizer: Any = None,
        bias_regularizer: Any = None,
        kernel_constraint: Any = None,
        bias_constraint: Any = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(bool(bias_axes), **kwargs)
        if not (match := _EQUATION.fullmatch(equation.replace(" ", ""))):
            raise ValueError(f"`equation` must be like 'ab,bc->ac' or '...b,bc->...c', but got {equation!r}.")
        self._terms = match.groups()
        if not set(bias_axes or "") <= set(match[3].strip(".")):
            raise ValueError(f"`bias_axes` must be letters of the output {match[3]!r}, but got {bias_axes!r}.")
        self.equation, self.bias_axes, self.activation = equation, bias_axes, activation
        self.output_shape = tuple(output_shape) if isinstance(output_shape, Sequence) else (output_shape,)
        self._configure("kernel", kernel_initializer, kernel_regularizer, kernel_constraint)
        self._configure("bias", bias_initializer, bias_regularizer, bias_constraint)

    def build(self, input_shape: PartialShape) -> None:
        source, kernel, target = (term.strip(".") for term in self._terms)
        hidden = len(input_shape) - len(source)
        if hidden < 0 or (hidden and "." not in self._terms[0]):
            raise ValueError(f"the equation {self.equation!r} is for inputs with {len(source)} axes.")
        sizes = dict(zip(source, input_shape[hidden if self._terms[0][0] == "." else 0 :], strict=False))
        for letter, size in zip(reversed(target), reversed(self.output_shape), strict=False):
            if size is not None and sizes.get(letter) not in (None, size):
                raise ValueError(f"axis {letter!r} has size {sizes[letter]}, but `output_shape` gives it {size}.")
            sizes[letter] = size or sizes.get(letter)

        def shape_of(letters: str, spanned: str) -> tuple[int, ...]:
            if unknown := [letter for letter in spanned if sizes.get(letter) is None]:
                raise ValueError(f"the weights need the size of axis {unknown[0]!r}. Give it in `output_shape`.")
            return tuple(sizes[letter] or 0 if letter in spanned else 1 for letter in letters)

        self.kernel = self._add_configured("kernel", shape_of(kernel, kernel), initializer=self._with_fans())
        self.bias = None
        if self.bias_axes:
            shape = shape_of(target[min(map(target.index, self.bias_axes)) :], self.bias_axes)
            self.bias = self._add_configured("bias", shape + (1,) * (hidden if self._terms[2][-1] == "." else 0))
        self.input_spec = InputSpec(ndim=len(input_shape))

    def _with_fans(self) -> Any:
        """The kernel's initializer. The equation says which axes are the fan in and which the fan out."""
        make, (source, kernel, target) = self.kernel_initializer, self._terms
        if not isinstance(make, initializers.VarianceScaling) or make.input_axes is not None:
            return make
        axes = [[i for i, letter in enumerate(kernel) if letter not in term] for term in (target, source)]
        return initializers.VarianceScaling(make.scale, make.mode, make.distribution, make.seed, *axes)

    def call(self, inputs: Tensor) -> Tensor:
        y = ops.einsum(self.equation, inputs, self.kernel)
        return self.activation(y if self.bias is None else y + self.bias)
