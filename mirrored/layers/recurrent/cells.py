"""The built-in cells. In `_step`, `x` is `inputs @ kernel + bias` and `u` is `h @ recurrent_kernel`."""

from collections.abc import Callable
from typing import Any

from mirrored import activations, ops
from mirrored.graph.cells import Cell, Gru, Lstm, Simple
from mirrored.graph.tensor import Shape, Tensor
from mirrored.layers.layer import catalog
from mirrored.layers.recurrent.gated import Feedback, GatedCell, GatedStep, passed_on
from mirrored.variables import Variable


@catalog.add()
class SimpleRNNCell(GatedCell):
    """One step of a `SimpleRNN`: `h = activation(inputs @ kernel + h @ recurrent_kernel + bias)`."""

    gates, _formula = 1, Simple

    def __init__(
        self,
        units: int,
        activation: Any = "tanh",
        use_bias: bool = True,
        kernel_initializer: Any = "glorot_uniform",
        recurrent_initializer: Any = "orthogonal",
        bias_initializer: Any = "zeros",
        kernel_regularizer: Any = None,
        recurrent_regularizer: Any = None,
        bias_regularizer: Any = None,
        kernel_constraint: Any = None,
        recurrent_constraint: Any = None,
        bias_constraint: Any = None,
        dropout: float = 0.0,
        recurrent_dropout: float = 0.0,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**passed_on(locals()))

    def _step(self, feedback: Callable[[range], Feedback]) -> GatedStep:
        recur = feedback(range(1))

        def step(x: list[Tensor], states: list[Tensor]) -> list[Tensor]:
            return [self.activation(x[0] + recur(states[0])[0])]

        return step


@catalog.add()
class LSTMCell(GatedCell):
    """One step of an `LSTM`, with the same arguments. Its states are `[h, c]`.

    `inputs @ kernel + h @ recurrent_kernel + bias` is split and activated to give the gates `i, f, g, o`. Then `c = f *
    c + i * g` and `h = o * activation(c)`.
    """

    gates, _formula = 4, Lstm

    def __init__(
        self,
        units: int,
        activation: Any = "tanh",
        recurrent_activation: Any = "sigmoid",
        use_bias: bool = True,
        kernel_initializer: Any = "glorot_uniform",
        recurrent_initializer: Any = "orthogonal",
        bias_initializer: Any = "zeros",
        unit_forget_bias: bool = True,
        kernel_regularizer: Any = None,
        recurrent_regularizer: Any = None,
        bias_regularizer: Any = None,
        kernel_constraint: Any = None,
        recurrent_constraint: Any = None,
        bias_constraint: Any = None,
        dropout: float = 0.0,
        recurrent_dropout: float = 0.0,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        options = passed_on(locals())
        self.recurrent_activation = activations.get(options.pop("recurrent_activation"))
        self.unit_forget_bias = options.pop("unit_forget_bias")
        super().__init__(**options)
        self.state_size = [self.units, self.units]

    def _add_bias(self, width: int) -> Variable:
        if not self.unit_forget_bias:
            return super()._add_bias(width)

        def initializer(shape: Shape, dtype: str) -> Tensor:
            first, rest = (self.bias_initializer((n * self.units,), dtype=dtype) for n in (1, 2))
            return ops.concatenate([first, ops.ones((self.units,), dtype), rest])

        return self._add_configured("bias", (width,), initializer=initializer)

    def _step(self, feedback: Callable[[range], Feedback]) -> GatedStep:
        recur, gate = feedback(range(4)), self.recurrent_activation

        def step(x: list[Tensor], states: list[Tensor]) -> list[Tensor]:
            h, c = states
            i, f, g, o = (a + b for a, b in zip(x, recur(h), strict=True))
            c = gate(f) * c + gate(i) * self.activation(g)
            return [gate(o) * self.activation(c), c]

        return step


@catalog.add()
class GRUCell(GatedCell):
    """One step of a `GRU`, with the same arguments: `h = z * h + (1 - z) * candidate`.

    The kernels' columns are for the update gate `z`, the reset gate and the candidate, in that order. With
    `reset_after`, the reset gate applies after the recurrent matmul, which then has its own bias. Without, it applies
    to `h` before.
    """

    gates, _formula = 3, Gru

    def __init__(
        self,
        units: int,
        activation: Any = "tanh",
        recurrent_activation: Any = "sigmoid",
        use_bias: bool = True,
        kernel_initializer: Any = "glorot_uniform",
        recurrent_initializer: Any = "orthogonal",
        bias_initializer: Any = "zeros",
        kernel_regularizer: Any = None,
        recurrent_regularizer: Any = None,
        bias_regularizer: Any = None,
        kernel_constraint: Any = None,
        recurrent_constraint: Any = None,
        bias_constraint: Any = None,
        dropout: float = 0.0,
        recurrent_dropout: float = 0.0,
        reset_after: bool = True,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        options = passed_on(locals())
        self.recurrent_activation = activations.get(options.pop("recurrent_activation"))
        self.reset_after = options.pop("reset_after")
        super().__init__(**options)

    def _add_bias(self, width: int) -> Variable:
        return self._add_configured("bias", (2, width) if self.reset_after else (width,))

    def _fused(self, training: bool | None) -> Cell | None:
        return super()._fused(training) if self.reset_after else None

    def _biases(self) -> tuple[Tensor | None, Tensor | None]:
        if self.bias is None or not self.reset_after:
            return super()._biases()
        bias, recurrent_bias = ops.unstack(self.bias.value)
        return bias, recurrent_bias

    def _step(self, feedback: Callable[[range], Feedback]) -> GatedStep:
        recur = feedback(range(3 if self.reset_after else 2))
        recur_reset = None if self.reset_after else feedback(range(2, 3))

        def step(x: list[Tensor], states: list[Tensor]) -> list[Tensor]:
            (h,) = states
            u = recur(h)
            z, reset = (self.recurrent_activation(x[gate] + u[gate]) for gate in range(2))
            past = reset * u[2] if recur_reset is None else recur_reset(reset * h)[0]
            return [z * h + (1 - z) * self.activation(x[2] + past)]

        return step
