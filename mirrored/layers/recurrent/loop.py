"""Running any cell along a sequence. Inside this module time is the first axis."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from mirrored import ops, tree
from mirrored.graph.tensor import Tensor
from mirrored.layers.arguments import parameters
from mirrored.layers.layer import Layer
from mirrored.layers.masks import aligned

# From one step's input and the states, as a flat list, to its output and the new states.
Step = Callable[[Tensor, list[Tensor]], tuple[Tensor, list[Tensor]]]

# While a sequence runs: the dropout masks that its cells have drawn, which hold for all its steps.
held_masks: ContextVar[dict[Any, list[Tensor]] | None] = ContextVar("held_masks", default=None)


def check_cell(cell: Any) -> None:
    if not hasattr(cell, "call") or getattr(cell, "state_size", None) is None or hasattr(cell, "go_backwards"):
        raise ValueError(
            f"A cell needs a method `call(inputs, states)` and a `state_size`, but got {cell!r}. "
            "Pass a cell such as `LSTMCell`, not a layer such as `LSTM`."
        )


def build_cell(cell: Any, shape: tuple[int | None, ...]) -> None:
    if isinstance(cell, Layer):
        cell.build(shape)


def as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def first_states(cell: Any, batch_size: int, dtype: str) -> list[Any]:
    """The states that the cell asks to start from, or else zeros."""
    if hasattr(cell, "get_initial_state"):
        return as_list(cell.get_initial_state(batch_size=batch_size))
    return tree.map_structure(lambda size: ops.zeros((batch_size, size), dtype), as_list(cell.state_size))


def step_of(cell: Any, training: bool | None) -> Step:
    """The step that a cell's `call` describes."""
    options = {"training": training} if "training" in parameters(type(cell).call) else {}
    call, sizes = cell if callable(cell) else cell.call, as_list(cell.state_size)

    def step(x: Tensor, states: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        result = call(x, tree.pack_like(sizes, states), **options)
        if not isinstance(result, list | tuple) or len(result) != 2:
            raise ValueError(f"{type(cell).__name__}.call must return `(output, new_states)`, but gave {result!r}.")
        output, new = result[0], tree.flatten(result[1])
        before, after = ([state.shape for state in each] for each in (states, new))
        if before != after:
            raise ValueError(f"{type(cell).__name__}.call was given states of shapes {before}, but returned {after}.")
        return output, new

    return step


def unroll(step: Step, xs: Tensor, states: list[Tensor], mask: Tensor | None) -> tuple[list[Tensor], list[Tensor]]:
    """Each step's output, and the last states. A masked step keeps the states and repeats the output."""
    outputs: list[Tensor] = []
    counts = [None] * len(xs) if mask is None else ops.unstack(mask)
    for x, counted in zip(ops.unstack(xs), counts, strict=True):
        output, new = step(x, states)
        if counted is not None:
            # An output that is also a state has a value before the first step. Others start from zero.
            old = next((s for s, n in zip(states, new, strict=True) if n is output), outputs[-1] if outputs else 0)
            output = ops.where(aligned(counted, output), output, old)
            new = [ops.where(aligned(counted, n), n, s) for s, n in zip(states, new, strict=True)]
        outputs.append(output)
        states = new
    return outputs, states
