"""The layer that runs a cell along a sequence."""

from typing import Any, ClassVar

from mirrored import ops, tree
from mirrored.graph.control.unrolling import scan_once, unrolled_scan, users_scan
from mirrored.graph.normalization import widen
from mirrored.graph.recurrence import recurrence
from mirrored.graph.tensor import Tensor
from mirrored.graph.trace import current_trace, tracing
from mirrored.layers.context import setting
from mirrored.layers.layer import Layer, catalog
from mirrored.layers.masks import aligned
from mirrored.layers.probing import is_probing
from mirrored.layers.recurrent import loop
from mirrored.layers.recurrent.gated import GatedCell
from mirrored.layers.recurrent.stacked import StackedRNNCells
from mirrored.layers.symbolic import PartialShape
from mirrored.variables import NonRevertibleVariable


class Recurrent(Layer):
    """A layer that is called on `sequences` and, perhaps, an `initial_state`."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # Keras 2, and so its files, pass the initial states in one list with the sequences.
        if len(args) == 1 and isinstance(args[0], list | tuple) and args[0] and getattr(args[0][0], "ndim", 0) > 2:
            sequences, *states = args[0]
            return super().__call__(sequences, **kwargs | ({"initial_state": states} if states else {}))
        return super().__call__(*args, **kwargs)

    def reset_state(self) -> None:
        raise NotImplementedError

    def reset_states(self) -> None:
        """Another name for `reset_state`."""
        self.reset_state()


@catalog.add()
class RNN(Recurrent):
    """Runs `cell`, or a list of cells as a stack, along axis 1 of `(batch, time, ...)` sequences.

    A cell has a `state_size`, and a method `call(inputs, states)` that returns `(output, new_states)`.

    - `return_sequences`: return every step's output, in the order of processing, instead of only the last.
    - `return_state`: return `(output, *last_states)`.
    - `go_backwards`: process the sequence from its end.
    - `stateful`: start each batch from the last one's final states. The batch size must then stay the same.
    - `unroll`: trace a custom cell once for each step, instead of as the body of a `scan`.
    - `zero_output_for_mask`: output zeros at masked steps, instead of repeating the last output. They always keep the
      states.
    """

    _unsupported: ClassVar = {"time_major": (False,)}

    def __init__(
        self,
        cell: Any,
        return_sequences: bool = False,
        return_state: bool = False,
        go_backwards: bool = False,
        stateful: bool = False,
        unroll: bool = False,
        zero_output_for_mask: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.cell = StackedRNNCells(cell) if isinstance(cell, list | tuple) else cell
        loop.check_cell(self.cell)
        self.return_sequences, self.return_state = return_sequences, return_state
        self.go_backwards, self.stateful, self.unroll = go_backwards, stateful, unroll
        self.zero_output_for_mask = zero_output_for_mask
        self.state_size = loop.as_list(self.cell.state_size)
        self.states: list[Any] | None = None
        if not self.trainable:
            self.trainable = False  # set again, now that there is a cell to freeze

    def build(self, sequences_shape: PartialShape, initial_state_shape: Any = None) -> None:
        if len(sequences_shape) < 3:
            raise ValueError(f"expected sequences of shape (batch, time, features), but got {sequences_shape}.")
        batch, _, *features = sequences_shape
        loop.build_cell(self.cell, (batch, *features))
        if self.stateful and batch is not None:
            self._add_states(batch)

    def _add_states(self, batch: int) -> None:
        with tracing(None):
            first = tree.flatten(self.get_initial_state(batch))
        self.states = tree.pack_like(
            self.state_size, (NonRevertibleVariable(x, dtype=self.dtype, name="rnn_state") for x in first)
        )

    def get_initial_state(self, batch_size: int) -> list[Any]:
        """The states that a sequence starts from: the cell's `get_initial_state`, or else zeros."""
        return loop.first_states(self.cell, batch_size, self.compute_dtype)

    def reset_state(self) -> None:
        """Set the states of a stateful layer to zero."""
        for state in tree.flatten(self.states or []):
            state.assign(ops.zeros(state.shape))

    def compute_mask(self, inputs: Any, previous_mask: Any) -> Any:
        return tree.flatten(previous_mask)[0] if self.return_sequences else None

    def call(self, sequences: Tensor, initial_state: Any = None, mask: Any = None, training: bool = False) -> Any:
        """Run the cell over `sequences`, from `initial_state` if given. `mask` is `(batch, time)`, false at padding."""
        if sequences.ndim < 3 or not sequences.shape[1]:
            raise ValueError("expected sequences of shape (batch, time, features), with at least one time step.")
        states = self._starting_states(len(sequences), initial_state)
        xs, counted = self._time_major(sequences), self._step_mask(tree.flatten(mask)[0], sequences)
        with setting(loop.held_masks, loop.HeldMasks(current_trace(), {})):
            outcome = self._run_cell(self.cell, xs, states, counted, training, self.compute_dtype)
        states = outcome.states
        if self.states is not None and not is_probing():
            for variable, state in zip(tree.flatten(self.states), states, strict=True):
                variable.assign(state)
        output = self._output(outcome, counted, sequences.shape[1])
        last_states = tree.pack_like(self.state_size, (ops.cast(state, self.compute_dtype) for state in states))
        return (output, *last_states) if self.return_state else output

    def _starting_states(self, batch: int, given: Any) -> list[Tensor]:
        if self.stateful and self.states is None and not is_probing():  # it was built for any batch size
            self._add_states(batch)
        if self.states is None or is_probing():
            states = [ops.convert_to_tensor(state) for state in tree.flatten(self.get_initial_state(batch))]
        else:
            states = [state.value for state in tree.flatten(self.states)]
            if len(states[0]) != batch:
                raise ValueError(
                    f"it is stateful, with states for {len(states[0])} rows, but got a batch of {batch}. "
                    "Pass that `batch_size`, and a number of samples that it divides."
                )
        if given is None:
            return states
        wanted, states = [state.shape for state in states], [ops.convert_to_tensor(x) for x in tree.flatten(given)]
        if (shapes := [state.shape for state in states]) != wanted:
            raise ValueError(f"`initial_state` must hold tensors of shapes {wanted}, but got {shapes}.")
        return states

    def _step_mask(self, mask: Tensor | None, sequences: Tensor) -> Tensor | None:
        if mask is None:
            return None
        if mask.shape[:2] != sequences.shape[:2]:
            raise ValueError(f"`mask` must have shape {sequences.shape[:2]}, but got {mask.shape}.")
        mask = ops.cast(mask, "bool")
        return self._time_major(ops.any(mask, tuple(range(2, mask.ndim))) if mask.ndim > 2 else mask)

    def _time_major(self, x: Tensor) -> Tensor:
        """Put time first, in the order of processing. Shape inference needs only one step."""
        if is_probing():
            x = x[:, :1]
        return ops.swapaxes(ops.flip(x, 1) if self.go_backwards else x, 0, 1)

    def _run_cell(
        self, cell: Any, xs: Tensor, states: list[Tensor], mask: Tensor | None, training: bool | None, dtype: str
    ) -> loop.Outcome:
        method = type(cell).call if getattr(cell, "activity_regularizer", None) is None else None
        scan = unrolled_scan if self.unroll else users_scan
        if method is GatedCell.call:  # which keeps its states in float32 all along the sequence
            cell.input_spec.check(Tensor(xs.shape[1:], xs.dtype))
            xs, states = cell._projected(xs, training), list(map(widen, states))
            if formula := cell._fused(training):
                weights, bias = cell._recurrent_weights()
                ys, last = recurrence(formula, xs, states, weights, bias, mask)
                return loop.Outcome(ops.cast(ys, dtype), ops.cast(last[0], dtype), last)
            step = cell._rest_of_step(xs.shape[1], training)
            return loop.run(scan if cell._runs_users_code else scan_once, step, xs, states, mask, dtype)
        if method is StackedRNNCells.call:  # each cell can do the whole sequence before the next one starts
            last_states = []
            for inner, own in cell._with_states(states):
                xs, last_output, own = self._run_cell(inner, xs, own, mask, training, cell.compute_dtype)
                last_states += own
            return loop.Outcome(xs, last_output, last_states)
        return loop.run(scan, loop.step_of(cell, training), xs, states, mask, dtype)

    def _output(self, outcome: loop.Outcome, counted: Tensor | None, length: int) -> Tensor:
        y = ops.cast(outcome.outputs if self.return_sequences else outcome.last_output, self.compute_dtype)
        if counted is not None and self.zero_output_for_mask:
            y = ops.where(aligned(counted if self.return_sequences else counted[-1], y), y, 0)
        return ops.swapaxes(ops.broadcast_to(y, (length, *y.shape[1:])), 0, 1) if self.return_sequences else y
