"""Running jobs side by side, each in a process that sees only its own devices."""

import atexit
import os
import sys
import weakref
from collections.abc import Callable, Iterable
from concurrent.futures import Executor
from functools import partial
from itertools import count
from typing import TYPE_CHECKING, Any

from mirrored.devices import discovery
from mirrored.devices.device import Device, check_count
from mirrored.experiments import placement
from mirrored.experiments.job import Job, Record
from mirrored.experiments.timeline import Timeline

if TYPE_CHECKING:
    from mirrored.experiments.scheduler import Scheduler


class Pool(Executor):
    """Runs independent jobs side by side, one on each GPU, as for a hyperparameter sweep.

    It is a `concurrent.futures.Executor`. Each worker is a process that sees only its own cards, numbered from "gpu:0",
    and each job starts with fresh global settings. Functions may be closures or come from a notebook, and may return
    models. The script needs no `__main__` guard.

    - `devices`: the devices to use. The default is every visible GPU that is free, or one worker on the CPU if there is
      no GPU. `["cpu"] * 2` gives two CPU workers.
    - `devices_per_job`: the number of devices that each job gets, for use with `MirroredStrategy()`.
    - `jobs_per_device`: the number of jobs that run at once on each device, or on each group of devices.
    - `verbose`: False hides the progress display, but not what jobs print.

    The pool claims its cards until it is shut down, and waits for any that another process has claimed.

    ```pycon
    >>> with mirrored.experiments.Pool(["cpu"], verbose=False) as pool:
    ...     jobs = [pool.submit(pow, 2, n) for n in (3, 4)]
    >>> [job.result() for job in jobs]
    [8, 16]

    ```
    """

    def __init__(
        self,
        devices: Iterable[discovery.Name] | None = None,
        *,
        devices_per_job: int = 1,
        jobs_per_device: int = 1,
        verbose: bool = True,
    ) -> None:
        if os.name != "posix":
            raise NotImplementedError("`Pool` does not run on Windows itself. Use it under WSL.")
        from mirrored.experiments.scheduler import Scheduler  # here, so that importing mirrored stays quick

        check_count("devices_per_job", devices_per_job)
        check_count("jobs_per_device", jobs_per_device)
        groups, claim = placement.claim_groups(devices, devices_per_job)
        self._devices = tuple(device for group in groups for device in group)
        self._scheduler = Scheduler(groups * jobs_per_device, claim, verbose)
        self._records: list[Record] = []
        self._numbers = count(1)
        weakref.finalize(self, self._scheduler.close).atexit = False  # a forgotten pool gives its cards back
        atexit.register(_finish_at_exit, weakref.ref(self._scheduler), os.getpid())

    @property
    def devices(self) -> tuple[Device, ...]:
        """The devices that the pool's workers run on."""
        return self._devices

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Job:
        """Queue `function(*args, **kwargs)`, and return its `Job`.

        The function and its arguments are pickled now, so later changes do not reach the job. Arrays from `share` are
        not copied.
        """
        from mirrored.experiments.messages import Request

        self._scheduler.check_open()
        record = Record(f"{_name_of(function)}-{next(self._numbers)}")
        job, call = Job(record, self._scheduler.kill), partial(function, *args, **kwargs)
        try:
            request = Request.of(call)
        except Exception as error:
            error.add_note("A job's function and arguments, and the globals that it uses, must be picklable.")
            job.set_exception(error)
            return job
        self._scheduler.add((job, record, request))
        self._records.append(record)
        return job

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Stop taking jobs, and release the devices once the submitted ones end. Leaving a `with` block calls this.

        `wait` blocks until then, and Ctrl-C during the wait kills the jobs. `cancel_futures` cancels those that have
        not started.
        """
        self._scheduler.close(cancel_futures)
        if wait:
            _join(self._scheduler)

    def timeline(self) -> Timeline:
        """Return a `Timeline` of the jobs that have started so far: which ran where and when."""
        return Timeline(self._records)

    def __exit__(self, kind: type[BaseException] | None, *exception: object) -> None:
        if kind and not issubclass(kind, Exception):  # Ctrl-C, or `sys.exit`
            self._scheduler.abort()
        self.shutdown()


def _name_of(function: Any) -> str:
    while isinstance(function, partial):
        function = function.func
    return str(getattr(function, "__name__", type(function).__name__)).strip("<>")


def _join(scheduler: "Scheduler") -> None:
    try:
        scheduler.join()
    except BaseException:
        scheduler.abort()
        raise


def _finish_at_exit(reference: "weakref.ref[Scheduler]", owner: int) -> None:
    """As with other executors, a script waits for its jobs, unless Ctrl-C is what ended it."""
    if (scheduler := reference()) and os.getpid() == owner:
        if isinstance(getattr(sys, "last_value", None), KeyboardInterrupt):
            scheduler.abort()
        scheduler.close()
        _join(scheduler)
