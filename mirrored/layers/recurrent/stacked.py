"""Several cells as one."""

from collections.abc import Sequence
from typing import Any

from mirrored import tree
from mirrored.graph.tensor import Tensor
from mirrored.layers.layer import Layer, catalog
from mirrored.layers.recurrent.loop import build_cell, check_cell, first_states, step_of
from mirrored.layers.symbolic import PartialShape


@catalog.add()
class StackedRNNCells(Layer):
    """A cell in which each of `cells` feeds the next. Its states are a list with an entry for each."""

    def __init__(self, cells: Sequence[Any], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if not isinstance(cells, list | tuple) or not cells:
            raise ValueError(f"`cells` must be a list of one or more cells, but got {cells!r}.")
        for cell in cells:
            check_cell(cell)
        self.cells = list(cells)
        if not self.trainable:
            self.trainable = False  # set again, now that there are cells to freeze

    @property
    def state_size(self) -> list[Any]:
        """The `state_size` of each cell."""
        return [cell.state_size for cell in self.cells]

    @property
    def output_size(self) -> int:
        """The size of the last cell's output."""
        return _output_size(self.cells[-1])

    def build(self, input_shape: PartialShape) -> None:
        for cell in self.cells:
            build_cell(cell, input_shape)
            input_shape = (input_shape[0], _output_size(cell))

    def get_initial_state(self, batch_size: int) -> list[Any]:
        """A list of starting states for each cell."""
        return [first_states(cell, batch_size, self.compute_dtype) for cell in self.cells]

    def call(self, inputs: Tensor, states: Any, training: bool = False) -> tuple[Tensor, Any]:
        """Run one step through all the cells, and return `(output, new_states)`."""
        new = []
        for cell, own in self._with_states(states):
            inputs, own = step_of(cell, training)(inputs, own)
            new += own
        return inputs, tree.pack_like(states, new)

    def _with_states(self, states: Any) -> list[tuple[Any, list[Tensor]]]:
        remaining = iter(tree.flatten(states))
        return [(cell, [next(remaining) for _ in tree.flatten(cell.state_size)]) for cell in self.cells]


def _output_size(cell: Any) -> int:
    return getattr(cell, "output_size", None) or tree.flatten(cell.state_size)[0]
