"""A step with a second, lighter program for the times when it only accumulates gradients."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from mirrored.backends.base import Workspace
from mirrored.compiler.program import Program
from mirrored.config import Settings
from mirrored.runtime.all_gather import AllGather
from mirrored.runtime.step import Step
from mirrored.runtime.storage import Storage


class AccumulateOnly(NamedTuple):
    """The accumulate-only program and its step counters."""

    program: Program
    cycles: Sequence[tuple[Storage, int]]  # an update is due in the step that makes a counter a multiple of its number

    def length(self) -> int:
        """How many steps can run before an update may be due. Reading the counters waits for the devices.

        A step that overflows only postpones the update, so this is a safe lower bound.
        """
        return min(steps - 1 - int(counter.get()) % steps for counter, steps in self.cycles)


class AccumulatingStep(Step):
    """A step that runs the accumulate-only program for as long as no update can be due.

    The full program decides on the device whether to update, so it is correct to run at any time.
    """

    def __init__(
        self,
        program: Program,
        accumulate_only: AccumulateOnly,
        state: Sequence[Storage],
        returned: Any,
        workspace: Workspace,
        settings: Settings,
        all_gather: AllGather,
    ) -> None:
        super().__init__(program, state, returned, workspace, settings, all_gather)
        self._light = Step(
            accumulate_only.program, state, returned, workspace, settings, all_gather, outputs=self.blocks
        )
        self._accumulate_only, self._left = accumulate_only, 0

    def load(self, workspace: Workspace) -> None:
        super().load(workspace)
        self._light.load(workspace)

    def unload(self) -> None:
        super().unload()
        self._light.unload()

    def reload(self) -> None:
        super().reload()
        self._light.load(self._workspace or Workspace(self.backend))

    @property
    def must_look_ahead(self) -> bool:
        return not self._light.is_undisturbed

    def look_ahead(self) -> None:
        """Read how many accumulate-only steps are left. This waits for the devices, once in each cycle."""
        self._left = self._accumulate_only.length()

    def run(self) -> None:
        if not self.is_loaded:
            self.reload()
        if self.must_look_ahead and self.backend.group.size == 1:
            self.look_ahead()
        if self._left:
            self._light.run()
            self._left, self.has_run = self._left - 1, True
        else:
            super().run()
