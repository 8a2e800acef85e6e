"""Layers that apply another layer in both directions, or to every time step."""

from collections.abc import Callable
from typing import Any

from mirrored import ops, tree
from mirrored.graph.tensor import Tensor
from mirrored.layers.arguments import parameters
from mirrored.layers.input_spec import InputSpec
from mirrored.layers.layer import Layer, catalog
from mirrored.layers.normalization import BatchNormalization
from mirrored.layers.recurrent.rnn import Recurrent
from mirrored.layers.symbolic import PartialShape
from mirrored.ops.checks import one_of
from mirrored.serialization import custom_object_scope, name_of

_MERGES: dict[str | None, Callable[[Tensor, Tensor], list[Tensor]]] = {
    "concat": lambda a, b: [ops.concatenate([a, b], -1)],
    "sum": lambda a, b: [a + b],
    "mul": lambda a, b: [a * b],
    "ave": lambda a, b: [(a + b) / 2],
    None: lambda a, b: [a, b],
}
_MUST_AGREE = ("stateful", "return_sequences", "return_state")


@catalog.add()
class Bidirectional(Recurrent):
    """Runs a copy of the recurrent `layer` forwards and another, or `backward_layer`, backwards.

    `merge_mode` joins their outputs: "concat", "sum", "mul", "ave", or None to return both. Weights and
    states list the forward layer's first. Masked steps of a returned sequence are zero.
    """

    _not_in_config = ("weights",)

    def __init__(
        self,
        layer: Any,
        merge_mode: str | None = "concat",
        weights: Any = None,
        backward_layer: Any = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        one_of("merge_mode", merge_mode, _MERGES)
        for given in (layer,) if backward_layer is None else (layer, backward_layer):
            if not isinstance(given, Layer) or not hasattr(given, "go_backwards"):
                raise ValueError(f"Bidirectional needs a recurrent layer, such as `LSTM(8)`, but got {given!r}.")
        self.merge_mode, self._first_weights = merge_mode, weights
        self.forward_layer = _copy(layer, "forward", layer.go_backwards)
        self.backward_layer = backward_layer or _copy(layer, "backward", not layer.go_backwards)
        self.stateful, self.return_sequences, self.return_state = (getattr(layer, name) for name in _MUST_AGREE)
        self.input_spec = layer.input_spec
        self._check_directions()
        for each in (self.forward_layer, self.backward_layer):
            each.zero_output_for_mask = self.return_sequences
        if not self.trainable:
            self.trainable = False  # set again, now that there are layers to freeze

    def _check_directions(self) -> None:
        if self.forward_layer.go_backwards == self.backward_layer.go_backwards:
            raise ValueError("`layer` and `backward_layer` run the same way. Give the second `go_backwards=True`.")
        for name in _MUST_AGREE:
            if getattr(self, name) != (other := getattr(self.backward_layer, name)):
                raise ValueError(f"`layer` has {name}={getattr(self, name)}, but `backward_layer` has {name}={other}.")

    @property
    def layer(self) -> Any:
        """The same as `forward_layer`."""
        return self.forward_layer

    @property
    def states(self) -> tuple[Any, ...] | None:
        """The state variables of a stateful layer, the forward ones first, or None."""
        return (*self.forward_layer.states, *self.backward_layer.states) if self.forward_layer.states else None

    def reset_state(self) -> None:
        """Set the states of a stateful layer to zero."""
        self.forward_layer.reset_state()
        self.backward_layer.reset_state()

    def build(self, sequences_shape: PartialShape, initial_state_shape: Any = None) -> None:
        self.forward_layer.build(sequences_shape)
        self.backward_layer.build(sequences_shape)
        if self._first_weights is not None:
            self.set_weights(self._first_weights)

    def compute_mask(self, inputs: Any, previous_mask: Any) -> Any:
        mask = tree.flatten(previous_mask)[0] if self.return_sequences else None
        return mask if self.merge_mode else [mask, mask]

    def call(self, sequences: Tensor, initial_state: Any = None, mask: Any = None, training: bool | None = None) -> Any:
        """Run both directions over `sequences`. `initial_state` lists the forward states, then the backward ones."""
        states = tree.flatten([] if initial_state is None else initial_state)
        count = len(tree.flatten(self.forward_layer.state_size))
        if states and len(states) <= count:
            raise ValueError(f"`initial_state` must list the states of both directions, but has only {len(states)}.")
        (ahead, *ahead_states), (back, *back_states) = (
            result if self.return_state else [result]
            for layer, own in ((self.forward_layer, states[:count]), (self.backward_layer, states[count:]))
            for result in [layer(sequences, initial_state=own or None, mask=mask, training=training)]
        )
        if self.merge_mode not in ("concat", None) and ahead.shape != back.shape:
            raise ValueError(f"{self.merge_mode!r} needs outputs of one shape, but got {ahead.shape} and {back.shape}.")
        if self.return_sequences:
            back = ops.flip(back, 1)
        merged = _MERGES[self.merge_mode](ops.cast(ahead, self.compute_dtype), ops.cast(back, self.compute_dtype))
        outputs = (*merged, *ahead_states, *back_states)
        return outputs[0] if len(outputs) == 1 else outputs


def _copy(layer: Any, direction: str, go_backwards: bool) -> Any:
    """A layer like this one, with weights of its own."""
    name = f"{direction}_{layer.name.removeprefix(f'{direction}_')}"
    with custom_object_scope({name_of(type(inner)): type(inner) for inner in layer._flatten_layers()}):
        config = layer.get_config() | {"name": name}
        if go_backwards != layer.go_backwards:
            config["go_backwards"] = go_backwards
        return type(layer).from_config(config)


@catalog.add()
class TimeDistributed(Layer):
    """Applies `layer`, with one set of weights, to every step of (batch, time, ...) inputs."""

    supports_masking = True

    def __init__(self, layer: Layer, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if not isinstance(layer, Layer):
            raise ValueError(f"TimeDistributed needs a layer, but got {layer!r}. Wrap a function in `Lambda`.")
        self.layer = layer
        self.input_spec = InputSpec(min_ndim=3)
        if not self.trainable:
            self.trainable = False  # set again, now that there is a layer to freeze

    def build(self, input_shape: PartialShape) -> None:
        self.layer.build((input_shape[0], *input_shape[2:]))

    def call(self, inputs: Tensor, training: bool | None = None, mask: Any = None) -> Any:
        batch, length = inputs.shape[:2]
        if mask is not None and mask.shape[:2] != (batch, length):
            raise ValueError(f"`mask` must have a shape that starts with {(batch, length)}, but got {mask.shape}.")
        if "mask" not in parameters(type(self.layer).call) or (mask is not None and mask.ndim < inputs.ndim - 1):
            mask = None

        def apply(x: Tensor, own_mask: Tensor | None) -> Any:
            return self.layer(x, training=training, **{} if own_mask is None else {"mask": own_mask})

        if training and self._has_batch_statistics():  # each time step must have its own statistics
            steps = list(
                map(apply, ops.unstack(inputs, axis=1), [None] * length if mask is None else ops.unstack(mask, axis=1))
            )
            return tree.pack_like(steps[0], (ops.stack(ys, 1) for ys in zip(*map(tree.flatten, steps), strict=True)))
        outputs = apply(_as_rows(inputs), None if mask is None else _as_rows(mask))
        return tree.map_structure(lambda y: _as_steps(y, batch, length), outputs)

    def compute_mask(self, inputs: Any, previous_mask: Any) -> Any:
        """A step is unmasked if any part of it is."""
        if previous_mask is None or previous_mask.ndim == 2:
            return previous_mask
        return ops.any(previous_mask, tuple(range(2, previous_mask.ndim)))

    def _has_batch_statistics(self) -> bool:
        return any(isinstance(layer, BatchNormalization) and layer.trainable for layer in self._flatten_layers())


def _as_rows(x: Tensor) -> Tensor:
    return ops.reshape(x, (x.shape[0] * x.shape[1], *x.shape[2:]))


def _as_steps(y: Tensor, batch: int, length: int) -> Tensor:
    """The inverse of `_as_rows`. It keeps a mask along the inner axes, and the logits behind probabilities."""
    result = ops.reshape(y, (batch, length, *y.shape[1:]))
    if y.mask is not None and y.mask.ndim > 1:
        result.mask = _as_steps(y.mask, batch, length)
    if y.logits is not None:
        result.logits = y.logits[0], _as_steps(y.logits[1], batch, length)
    return result
