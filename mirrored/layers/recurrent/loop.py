"""Running any cell along a sequence. Inside this module time is the first axis."""

from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple

from mirrored import ops, tree
from mirrored.graph.control.scan import ScanStep
from mirrored.graph.control.unrolling import scan_once
from mirrored.graph.tensor import Tensor
from mirrored.graph.trace import Trace
from mirrored.layers.arguments import parameters
from mirrored.layers.layer import Layer
from mirrored.layers.masks import aligned

# From one step's input and the states, as a flat list, to its output and the new states.
CellStep = Callable[[Tensor, list[Tensor]], tuple[Tensor, list[Tensor]]]
Scan = Callable[[ScanStep, list[Tensor], list[Tensor], int], tuple[list[Tensor], list[Tensor]]]


class HeldMasks(NamedTuple):
    """The dropout masks that all steps of a sequence share, and the trace outside the loop that draws them."""

    trace: Trace | None
    masks: dict[Any, list[Tensor]]


held_masks: ContextVar[HeldMasks | None] = ContextVar("held_masks", default=None)


class Outcome(NamedTuple):
    outputs: Tensor  # of all the steps
    last_output: Tensor
    states: list[Tensor]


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


def step_of(cell: Any, training: bool | None) -> CellStep:
    """Wrap a cell's `call` as a step on flat states, checking what it returns."""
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


def run(scan: Scan, step: CellStep, xs: Tensor, states: list[Tensor], mask: Tensor | None, dtype: str) -> Outcome:
    """Run `step` along `xs`, casting the outputs to `dtype`. A masked step keeps the states and repeats the output."""
    output_state: int | None = None

    def masked_step(old: list[Tensor], slices: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        nonlocal output_state
        output, new = step(slices[0], old)
        output_state = next((n for n, state in enumerate(new) if state is output), None)
        new = list(map(partial(_unless_masked, slices[1]), new, old)) if mask is not None else new
        return new, [ops.cast(output if output_state is None else new[output_state], dtype)]

    last, (outputs,) = scan(masked_step, states, [xs] if mask is None else [xs, mask], len(xs))
    if output_state is not None:
        return Outcome(outputs, ops.cast(last[output_state], dtype), last)
    outputs = outputs if mask is None else _repeated_where_masked(outputs, mask)
    return Outcome(outputs, outputs[-1], last)


def _unless_masked(counted: Tensor, new: Tensor, old: Tensor) -> Tensor:
    return ops.where(aligned(counted, new), new, old)


def _repeated_where_masked(outputs: Tensor, mask: Tensor) -> Tensor:
    """Repeat the previous output at masked steps, or give zeros before the first unmasked one."""

    def step(previous: list[Tensor], slices: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        output = _unless_masked(*slices, *previous)
        return [output], [output]

    return scan_once(step, [ops.zeros(outputs.shape[1:], outputs.dtype)], [mask, outputs], len(mask))[1][0]
