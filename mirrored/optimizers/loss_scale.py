"""Dynamic loss scaling, which keeps float16 gradients between underflow and overflow."""

from mirrored import ops
from mirrored.graph.reductions import require
from mirrored.graph.tensor import Tensor
from mirrored.variables import NonRevertibleVariable

# Training stops after this many overflows in a row at a scale of 1.
_PATIENCE = 25
_COLLAPSED = (
    "Training stopped: the gradients were NaN or infinite in {value} steps in a row even with a loss scale "
    "of 1, so those steps were skipped. Look for NaN or huge values in the data, lower the learning rate, "
    "or use the policy 'mixed_bfloat16' or 'float32'."
)


class LossScale:
    """Doubles after `growth_steps` finite steps in a row, and halves at each overflow, down to 1."""

    def __init__(self, initial_scale: float = 2.0**15, growth_steps: int = 2000) -> None:
        if not 1 <= initial_scale < 2.0**127:
            raise ValueError(f"`initial_scale` must be from 1 to 2^127, but got {initial_scale}.")
        if growth_steps < 1:
            raise ValueError(f"`dynamic_growth_steps` must be at least 1, but got {growth_steps}.")
        self.initial_scale = initial_scale
        self.growth_steps = growth_steps
        self.finite_steps = NonRevertibleVariable(0, dtype="int32", name="step_counter")
        self.scale = NonRevertibleVariable(initial_scale, dtype="float32", name="dynamic_scale")
        self.hopeless_steps = NonRevertibleVariable(0, dtype="int32", name="hopeless_steps")

    @property
    def variables(self) -> list[NonRevertibleVariable]:
        return [self.finite_steps, self.scale, self.hopeless_steps]

    def update(self, finite: Tensor, was_used: bool) -> None:
        """Adjust the scale after a step. If the step did not scale its loss (`was_used`), only count overflows."""
        scale = self.scale.value
        hopeless = ~finite & (scale <= 1) if was_used else ~finite
        self.hopeless_steps.assign(ops.where(hopeless, self.hopeless_steps + 1, 0))
        if was_used:
            streak = ops.where(finite, self.finite_steps + 1, 0)
            grows = streak >= self.growth_steps
            grown = ops.where(grows & (scale < 2.0**127), scale * 2, scale)
            self.scale.assign(ops.where(finite, grown, ops.maximum(scale * 0.5, 1)))
            self.finite_steps.assign(ops.where(grows, 0, streak))
        require(self.hopeless_steps < _PATIENCE, self.hopeless_steps.value, _COLLAPSED)
