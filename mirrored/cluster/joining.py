"""Joining the job that this process is part of."""

import faulthandler
import sys
import warnings
from typing import Any

from mirrored.cluster import launchers
from mirrored.cluster.ending import exit_after
from mirrored.cluster.launchers import LaunchInfo
from mirrored.cluster.mpi_group import MpiProcessGroup
from mirrored.cluster.process_group import ALONE, ProcessGroup
from mirrored.cluster.transport import Transport

_group: ProcessGroup = ALONE


def joined() -> ProcessGroup:
    """The process group that this process has joined, or `ALONE`. It never leaves a group."""
    return _group


def join(timeout: float) -> ProcessGroup:
    """Join the MPI job that launched this process, if there is one, and set the time limit for its waits."""
    global _group
    if _group is ALONE and (mpi := _start(timeout)):
        _group = MpiProcessGroup(Transport(mpi, timeout))
    if _group is not ALONE:
        _group.transport.timeout = timeout
    return _group


def _start(timeout: float) -> Any:
    """Initialize MPI and return `mpi4py.MPI`, or return None if there are no other workers."""
    launch = launchers.detect()
    if launch is None and "mpi4py.MPI" not in sys.modules:
        if idle := launchers.idle_tasks():
            warnings.warn(f"SLURM has granted {idle + 1} tasks, but there is one worker. Use `srun`.", stacklevel=4)
        return None
    if launch and launch.size == 1:
        return None
    mpi = _load(timeout)
    size = mpi.COMM_WORLD.Get_size()
    if launch and not launch.matches(size):
        raise _mismatch(launch, size, mpi)
    return mpi if size > 1 else None


def _load(timeout: float) -> Any:
    try:
        import mpi4py

        mpi4py.rc.initialize, mpi4py.rc.finalize = False, True  # the import would start MPI with no time limit
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:  # the latter if it finds no MPI library
        raise ImportError(
            "Several workers need mpi4py and an MPI library. Run `pip install '.[cluster]'` in your clone of mirrored, "
            "and load your cluster's MPI module or `pip install mpich`."
        ) from error
    if not MPI.Is_initialized():
        _wait_for_all_workers_to_start(MPI, timeout)
    return MPI


def _wait_for_all_workers_to_start(mpi: Any, timeout: float) -> None:
    """Initialize MPI. No Python thread runs meanwhile, so a timeout prints only a stack with this name in it."""
    exit_after(timeout)
    try:
        mpi.Init_thread()
    finally:
        faulthandler.cancel_dump_traceback_later()


def _mismatch(launch: LaunchInfo, size: int, mpi: Any) -> RuntimeError:
    library, version = mpi.get_vendor()
    return RuntimeError(
        f"This process is one of {launch.size or 'several'} that {launch.launcher} has started ({launch.variable} is "
        f"set), but its MPI library, {library} {'.'.join(map(str, version))}, counts {size}. The launcher does not "
        "match the library, and each process would train a separate model. Use that library's own `mpiexec`, or "
        "`srun --mpi=pmi2` for MPICH and `srun --mpi=pmix` for Open MPI."
    )
