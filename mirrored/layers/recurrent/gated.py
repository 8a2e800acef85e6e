"""What the built-in cells share: their weights, their dropout, and the matmuls that feed their gates."""

from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

from mirrored import activations, ops, random, tree
from mirrored.graph.cells import ACTIVATIONS, Cell
from mirrored.graph.normalization import widen
from mirrored.graph.tensor import Shape, Tensor
from mirrored.graph.trace import current_trace, tracing
from mirrored.layers.input_spec import InputSpec, known_size
from mirrored.layers.layer import Layer
from mirrored.layers.recurrent.loop import CellStep, HeldMasks, held_masks
from mirrored.layers.symbolic import PartialShape
from mirrored.ops.checks import fraction, positive
from mirrored.variables import Variable

# Maps the hidden state to its contribution to each of some gates.
Feedback = Callable[[Tensor], list[Tensor]]
# Maps the input's contribution to each gate, and the states, to the new states. The first is also the output.
GatedStep = Callable[[list[Tensor], list[Tensor]], list[Tensor]]


def passed_on(arguments: dict[str, Any]) -> dict[str, Any]:
    """A constructor's `locals()`, as keywords for the constructor that it calls."""
    named = {name: value for name, value in arguments.items() if name not in ("self", "kwargs", "__class__")}
    return named | arguments["kwargs"]


class GatedCell(Layer):
    """Base of the cells whose kernels have `gates` blocks of `units` columns. A subclass defines `_step`.

    Matmuls use the compute dtype. Gates and states are in at least float32, so that rounding errors do not build up
    along the sequence.
    """

    gates: ClassVar[int]
    _formula: ClassVar[type[Cell]]
    state_size: int | list[int]
    bias_initializer: Any

    def __init__(self, **options: Any) -> None:
        for role in ("kernel", "recurrent", "bias"):
            self._configure(role, *(options.pop(f"{role}_{x}") for x in ("initializer", "regularizer", "constraint")))
        self.state_size = self.output_size = self.units = positive("units", options.pop("units"))
        self.activation = activations.get(options.pop("activation"))
        self.use_bias = options.pop("use_bias")
        self.dropout = fraction("dropout", options.pop("dropout"))
        self.recurrent_dropout = fraction("recurrent_dropout", options.pop("recurrent_dropout"))
        self.seed = options.pop("seed")
        # As in Keras, the gates share one input mask unless there is recurrent dropout too.
        self._mask_per_gate = options.pop("implementation", 2) == 1 or self.recurrent_dropout > 0
        super().__init__(**options)
        if self.dropout or self.recurrent_dropout:
            self.seed_generator = random.SeedGenerator(self.seed)

    def build(self, input_shape: PartialShape) -> None:
        features, width = known_size(input_shape, -1), self.gates * self.units
        self.kernel = self._add_configured("kernel", (features, width))
        self.recurrent_kernel = self._add_configured("recurrent", (self.units, width), name="recurrent_kernel")
        self.bias = self._add_bias(width) if self.use_bias else None
        self.input_spec = InputSpec(ndim=2, axes={-1: features})

    def _add_bias(self, width: int) -> Variable:
        return self._add_configured("bias", (width,))

    def get_initial_state(self, batch_size: int) -> list[Tensor]:
        """A list with zeros of shape `(batch_size, units)` for each state."""
        return [ops.zeros((batch_size, size), self.compute_dtype) for size in tree.flatten(self.state_size)]

    def call(self, inputs: Tensor, states: Any, training: bool = False) -> tuple[Tensor, Any]:
        """Run one step on `(batch, features)` inputs, and return `(output, new_states)`."""
        x = ops.squeeze(self._projected(ops.expand_dims(inputs, 0), training), 0)
        output, new = self._rest_of_step(len(x), training)(x, tree.flatten(states))
        return self._rounded(output), tree.pack_like(states, map(self._rounded, new))

    @property
    def _runs_users_code(self) -> bool:
        """Whether an activation is a layer or a user's function, which may need a call for each step."""
        own = (self.activation, getattr(self, "recurrent_activation", self.activation))
        return not all(f is getattr(activations, getattr(f, "__name__", ""), None) for f in own)

    def _fused(self, training: bool | None) -> Cell | None:
        """This cell's formula for the fused recurrence primitive, or None if its options rule that out."""
        name = next((name for name in ACTIVATIONS if self.activation is getattr(activations, name)), None)
        has_sigmoids = getattr(self, "recurrent_activation", activations.sigmoid) is activations.sigmoid
        is_plain = has_sigmoids and not (training and self.recurrent_dropout)
        return self._formula(name) if name and is_plain else None

    def _recurrent_weights(self) -> tuple[Tensor, Tensor | None]:
        """The kernel and the bias of the recurrent matmul."""
        return self._rounded(self.recurrent_kernel.value), self._blocks(self._biases()[1], 1)[0]

    def _projected(self, xs: Tensor, training: bool | None) -> Tensor:
        """The input projection of all (time, batch, features) steps at once, outside the loop."""
        _, batch, features = xs.shape
        inputs = [widen(xs) * mask for mask in self._masks("dropout", (batch, features), training)] or [xs]
        kernels, biases = (self._blocks(weight, len(inputs)) for weight in (self.kernel.value, self._biases()[0]))
        return ops.concatenate(list(map(_affine, inputs, kernels, biases)), -1)

    def _rest_of_step(self, batch: int, training: bool | None) -> CellStep:
        """The function for one step, given an input that is already projected."""
        masks = self._masks("recurrent_dropout", (batch, self.units), training)
        advance = self._step(lambda gates: self._feedback(gates, masks))

        def step(x: Tensor, states: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
            new = advance(_gates(x, self.gates), [widen(state) for state in states])
            return new[0], new

        return step

    def _feedback(self, gates: range, masks: list[Tensor]) -> Feedback:
        """The recurrent matmul for these gates: one for all, or one for each if each has a dropout mask."""
        columns, count = slice(gates.start * self.units, gates.stop * self.units), len(gates) if masks else 1
        bias = self._biases()[1]
        kernels = self._blocks(self.recurrent_kernel.value[:, columns], count)
        biases = self._blocks(None if bias is None else bias[columns], count)
        products = [partial(_affine, kernel=kernel, bias=bias) for kernel, bias in zip(kernels, biases, strict=True)]
        if not masks:
            return lambda h: _gates(products[0](h), len(gates))
        return lambda h: [widen(product(h * masks[gate])) for product, gate in zip(products, gates, strict=True)]

    def _step(self, feedback: Callable[[range], Feedback]) -> GatedStep:
        """The cell's formula. `feedback(gates)` returns the recurrent matmul for those gates."""
        raise NotImplementedError

    def _blocks(self, weight: Tensor | None, count: int) -> list[Any]:
        if weight is None:
            return [None] * count
        return [self._rounded(block) for block in (ops.split(weight, count, -1) if count > 1 else [weight])]

    def _biases(self) -> tuple[Tensor | None, Tensor | None]:
        """The bias of the input matmul, and that of the recurrent one."""
        return None if self.bias is None else self.bias.value, None

    def _rounded(self, x: Tensor) -> Tensor:
        return ops.cast(x, self.compute_dtype)

    def _masks(self, option: str, shape: Shape, training: bool | None) -> list[Tensor]:
        """The masks for that kind of dropout: none, one, or one for each gate."""
        rate, held = getattr(self, option), held_masks.get()
        if not training or not rate:
            return []
        held = held or HeldMasks(current_trace(), {})
        if (self, option) not in held.masks:
            with tracing(held.trace):
                held.masks[self, option] = [
                    random.dropout(ops.ones(shape), rate, seed=self.seed_generator)
                    for _ in range(self.gates if self._mask_per_gate else 1)
                ]
        return held.masks[self, option]


def _affine(x: Tensor, kernel: Tensor, bias: Tensor | None) -> Tensor:
    y = ops.matmul(ops.cast(x, kernel.dtype), kernel)
    return y if bias is None else y + bias


def _gates(x: Tensor, count: int) -> list[Tensor]:
    """Split into gates before computing anything from them, so that all that follows fuses into one kernel."""
    return [widen(gate) for gate in ops.split(x, count, -1)]
