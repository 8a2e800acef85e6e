"""The loop of Keras's recurrent layers."""

from collections.abc import Callable
from typing import Any, NoReturn

from keras.src import tree

from keras_mirrored.src.tensors import convert_to_tensor
from mirrored import ops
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
    """The last output, all the outputs in the order that they were made, and the last states."""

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


def cudnn_ok(*args: Any, **kwargs: Any) -> bool:
    return False


def _unfused(*args: Any, **kwargs: Any) -> NoReturn:
    """This is how a back end tells Keras's layers to run their cells through `rnn`."""
    raise NotImplementedError


lstm = gru = bidirectional_lstm = bidirectional_gru = _unfused
