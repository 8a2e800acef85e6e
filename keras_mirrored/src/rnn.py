"""The loop of Keras's recurrent layers, and the fused form of its LSTM and GRU."""

from collections.abc import Callable
from typing import Any, NoReturn

from keras.src import tree
from keras.src.backend.common import global_state

from keras_mirrored.src.tensors import convert_to_tensor
from mirrored import ops
from mirrored.graph.cells import ACTIVATIONS, Cell, Gru, Lstm
from mirrored.graph.recurrence import recurrence
from mirrored.graph.tensor import Tensor


def rnn(
    step_function: Callable[[Any, Any], tuple[Any, Any]],
    inputs: Any,
    initial_states: Any,
    go_backwards: bool = False,
    mask: Any = None,
    constants: Any = None,
    unroll: bool = False,
    input_length: int | None = None,
    time_major: bool = False,
    zero_output_for_mask: bool = False,
    return_all_outputs: bool = True,
) -> tuple[Any, Any, Any]:
    """Run a cell over time with `scan`. Returns the last output, all outputs in processing order, and the states."""

    def swapped(x: Any) -> Tensor:
        return convert_to_tensor(x) if time_major else ops.swapaxes(convert_to_tensor(x), 0, 1)

    def step(flat_states: list[Tensor], sequences: list[Tensor]) -> tuple[list[Tensor], Any]:
        states = tree.pack_sequence_as(initial_states, flat_states)
        now = tree.pack_sequence_as(inputs, sequences if mask is None else sequences[:-1])
        output, new_states = step_function(now, (*states, *constants) if constants else states)
        new = [ops.cast(x, old.dtype) for x, old in zip(tree.flatten(new_states), flat_states, strict=True)]
        if mask is None:
            return new, output
        # A masked step keeps the states, and repeats the output, which is the first state of the last cell.
        before = states[-1][0] if tree.is_nested(states[0]) else states[0]
        output = tree.map_structure(lambda y: _if(sequences[-1], y, 0 if zero_output_for_mask else before), output)
        return [_if(sequences[-1], x, old) for x, old in zip(new, flat_states, strict=True)], output

    sequences = [swapped(x) for x in tree.flatten(inputs) + ([] if mask is None else [mask])]
    sequences = [ops.flip(x, 0) for x in sequences] if go_backwards else sequences
    start = [convert_to_tensor(state) for state in tree.flatten(initial_states)]
    states, outputs = ops.scan(step, start, sequences, unroll=bool(unroll) or 1)
    last = tree.map_structure(lambda y: y[-1], outputs)
    return last, tree.map_structure(swapped, outputs), tree.pack_sequence_as(initial_states, states)


def _if(mask: Tensor, new: Tensor, old: Any) -> Tensor:
    counted = ops.any(mask, tuple(range(1, mask.ndim)))
    return ops.where(ops.reshape(counted, (len(mask), *[1] * (new.ndim - 1))), new, old)


def lstm(
    inputs: Any, initial_state_h: Any, initial_state_c: Any, mask: Any, *, bias: Any, **options: Any
) -> tuple[Tensor, Tensor, list[Tensor]]:
    """Run an LSTM as one fused primitive, with the same results as `rnn`."""
    return _fused(Lstm, inputs, [initial_state_h, initial_state_c], mask, bias, None, **options)


def gru(
    inputs: Any, initial_state: Any, mask: Any, *, bias: Any, reset_after: bool = True, **options: Any
) -> tuple[Tensor, Tensor, list[Tensor]]:
    """Run a GRU as one fused primitive, with the same results as `rnn`."""
    if not reset_after:
        _unfused()
    biases = [None, None] if bias is None else ops.unstack(convert_to_tensor(bias))
    return _fused(Gru, inputs, [initial_state], mask, *biases, **options)


def _fused(
    formula: type[Cell],
    inputs: Any,
    states: list[Any],
    mask: Any,
    bias: Any,
    recurrent_bias: Any,
    *,
    kernel: Any,
    recurrent_kernel: Any,
    activation: Any,
    recurrent_activation: Any,
    return_sequences: bool = False,
    go_backwards: bool = False,
    unroll: bool = False,
) -> tuple[Tensor, Tensor, list[Tensor]]:
    from keras.src import activations  # which imports the back end

    name = next((name for name in ACTIVATIONS if activation is getattr(activations, name)), None)
    if name is None or recurrent_activation is not activations.sigmoid:
        _unfused()
    zeroes_masked = mask is not None and _layer_of(recurrent_kernel).zero_output_for_mask
    weights = convert_to_tensor(recurrent_kernel)

    def time_major(x: Tensor) -> Tensor:
        return ops.swapaxes(ops.flip(x, 1) if go_backwards else x, 0, 1)

    def rounded(x: Any) -> Tensor:
        return convert_to_tensor(x, weights.dtype)

    x = ops.matmul(time_major(rounded(inputs)), rounded(kernel))
    if mask is not None:
        mask = convert_to_tensor(mask, "bool")
        mask = time_major(ops.any(mask, tuple(range(2, mask.ndim))) if mask.ndim > 2 else mask)
    x, recurrent_bias = (
        x if bias is None else x + rounded(bias),
        None if recurrent_bias is None else rounded(recurrent_bias),
    )
    ys, last = recurrence(formula(name), x, list(map(convert_to_tensor, states)), weights, recurrent_bias, mask)
    last = list(map(rounded, last))
    output = _if(mask[-1], last[0], 0) if zeroes_masked else last[0]
    return output, ops.swapaxes(ops.where(mask[..., None], ys, 0) if zeroes_masked else ys, 0, 1), last


def _layer_of(recurrent_kernel: Any) -> Any:
    """Find the layer that is being called, since Keras does not pass its `zero_output_for_mask` to the back end."""
    scopes = global_state.get_global_attribute("name_scope_stack")
    layer = scopes[-1].caller if scopes else None
    if getattr(getattr(layer, "cell", None), "recurrent_kernel", None) is not recurrent_kernel:
        _unfused()
    return layer


def cudnn_ok(*args: Any, **kwargs: Any) -> bool:
    return False


def _unfused(*args: Any, **kwargs: Any) -> NoReturn:
    """Raise NotImplementedError, which tells Keras's layer to fall back to `rnn`."""
    raise NotImplementedError


# Keras then calls each direction, and the compiler runs the two together.
bidirectional_lstm = bidirectional_gru = _unfused
