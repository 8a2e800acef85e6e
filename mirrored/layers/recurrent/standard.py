"""`RNN` with each of the built-in cells."""

from typing import Any, ClassVar, Self

from mirrored.layers.arguments import parameters
from mirrored.layers.input_spec import InputSpec
from mirrored.layers.layer import catalog
from mirrored.layers.recurrent.cells import GRUCell, LSTMCell, SimpleRNNCell
from mirrored.layers.recurrent.gated import GatedCell, passed_on
from mirrored.layers.recurrent.rnn import RNN
from mirrored.naming import snake_case


class StandardRNN(RNN):
    """An `RNN` that makes its own built-in cell, and exposes the cell's options as attributes."""

    _cell_class: ClassVar[type[GatedCell]]
    _not_in_config = ("cell", "use_cudnn")

    def __init__(self, **options: Any) -> None:
        self.use_cudnn = options.pop("use_cudnn", "auto")  # a hint, which changes no result
        if self.use_cudnn not in ("auto", True, False):
            raise ValueError(f"`use_cudnn` must be 'auto', True or False, but got {self.use_cudnn!r}.")
        names = (*parameters(self._cell_class.__init__), "implementation")
        own = {name: options.pop(name) for name in names if name in options}
        cell = self._cell_class(**own, dtype=options.get("dtype"), name=snake_case(self._cell_class.__name__))
        super().__init__(cell, **options)
        self.input_spec = InputSpec(ndim=3)

    def __getattr__(self, name: str) -> Any:
        if name in parameters(self._cell_class.__init__):
            return getattr(self.cell, name)
        return object.__getattribute__(self, name)  # for its usual error

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        # Keras 2 repeats the model's input shape in its first layer.
        return super().from_config({key: value for key, value in config.items() if key != "batch_input_shape"})


@catalog.add()
class SimpleRNN(StandardRNN):
    """A fully connected recurrent layer, from `(batch, time, features)` to `(batch, units)`.

    `SimpleRNNCell` gives the formula, and the arguments are as in `LSTM`.
    """

    _cell_class = SimpleRNNCell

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
        activity_regularizer: Any = None,
        kernel_constraint: Any = None,
        recurrent_constraint: Any = None,
        bias_constraint: Any = None,
        dropout: float = 0.0,
        recurrent_dropout: float = 0.0,
        return_sequences: bool = False,
        return_state: bool = False,
        go_backwards: bool = False,
        stateful: bool = False,
        unroll: bool = False,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**passed_on(locals()))


@catalog.add()
class LSTM(StandardRNN):
    """A long short-term memory layer, from `(batch, time, features)` to `(batch, units)`.

    `LSTMCell` gives the formula, and `RNN` describes `return_sequences` and the other options of the loop.

    - `activation`, `recurrent_activation`: for the candidate and the output, and for the gates.
    - `unit_forget_bias`: start the forget gate's bias at 1.
    - `dropout`, `recurrent_dropout`: the rates for the inputs and for the hidden state. All steps share the masks.
    - `use_cudnn`: ignored.
    """

    _cell_class = LSTMCell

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
        activity_regularizer: Any = None,
        kernel_constraint: Any = None,
        recurrent_constraint: Any = None,
        bias_constraint: Any = None,
        dropout: float = 0.0,
        recurrent_dropout: float = 0.0,
        seed: int | None = None,
        return_sequences: bool = False,
        return_state: bool = False,
        go_backwards: bool = False,
        stateful: bool = False,
        unroll: bool = False,
        use_cudnn: bool | str = "auto",
        **kwargs: Any,
    ) -> None:
        super().__init__(**passed_on(locals()))


@catalog.add()
class GRU(StandardRNN):
    """A gated recurrent unit layer, from `(batch, time, features)` to `(batch, units)`.

    `GRUCell` gives the formula and explains `reset_after`. The other arguments are as in `LSTM`.
    """

    _cell_class = GRUCell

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
        activity_regularizer: Any = None,
        kernel_constraint: Any = None,
        recurrent_constraint: Any = None,
        bias_constraint: Any = None,
        dropout: float = 0.0,
        recurrent_dropout: float = 0.0,
        seed: int | None = None,
        return_sequences: bool = False,
        return_state: bool = False,
        go_backwards: bool = False,
        stateful: bool = False,
        unroll: bool = False,
        reset_after: bool = True,
        use_cudnn: bool | str = "auto",
        **kwargs: Any,
    ) -> None:
        super().__init__(**passed_on(locals()))
