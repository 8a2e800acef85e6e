"""Finding out from the environment whether a launcher has started this process as one of several."""

import os
from typing import NamedTuple


class LaunchInfo(NamedTuple):
    """What the environment says about the launcher that started this process."""

    launcher: str
    variable: str  # the environment variable that identified it
    size: int | None  # the number of processes, if the launcher sets it
    rank: int = 0  # used only if the size is unknown

    def matches(self, world_size: int) -> bool:
        """Whether an MPI library that counts so many processes can have understood the launcher."""
        return world_size == self.size if self.size else world_size > self.rank


# `mpiexec` may start its own helpers with `srun`, whose variables then count those. So it comes first.
_SIZES = {
    "OMPI_COMM_WORLD_SIZE": "Open MPI's mpiexec",
    "MV2_COMM_WORLD_SIZE": "MVAPICH's mpiexec",
    "PMI_SIZE": "mpiexec or srun",
    "JSM_NAMESPACE_SIZE": "jsrun",
    "SLURM_STEP_NUM_TASKS": "srun",
}
_RANKS = {"PMIX_RANK": "a PMIx launcher", "PMI_RANK": "a PMI launcher", "PALS_RANKID": "PALS", "ALPS_APP_PE": "aprun"}


def detect() -> LaunchInfo | None:
    """The launcher that started this process, or None if there is no sign of one."""
    launch = _by_size_or_rank()
    if launch and launch.size != 1:
        return launch
    # The one task of an `srun`, such as a shell, may itself have run a launcher that sets none of those variables.
    if "PMI_PORT" in os.environ and "PMI_ID" in os.environ:
        return LaunchInfo("mpiexec -pmi-port", "PMI_ID", None, _number("PMI_ID"))
    if "LOCAL_RANK" in os.environ and (size := _number("WORLD_SIZE")):
        return LaunchInfo("torchrun", "WORLD_SIZE", size)
    return launch


def _by_size_or_rank() -> LaunchInfo | None:
    for variable, launcher in _SIZES.items():
        if size := _number(variable):
            return LaunchInfo(launcher, variable, size)
    for variable, launcher in _RANKS.items():
        if variable in os.environ:
            return LaunchInfo(launcher, variable, None, _number(variable))
    if rank := _number("SLURM_PROCID"):  # a batch script has these too, as task 0, though it is a single process
        return LaunchInfo("srun", "SLURM_PROCID", _number("SLURM_NTASKS") or None, rank)
    return None


def idle_tasks() -> int:
    """How many more tasks SLURM has granted to a script that no launcher has started."""
    return max(0, _number("SLURM_NTASKS") - 1)


def _number(variable: str) -> int:
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() else 0
