"""A pool's queue, and the threads that each look after one worker process."""

import contextlib
import threading
import time
from collections import Counter, deque
from functools import partial
from queue import SimpleQueue
from typing import Any

from mirrored.devices.claims import Claim
from mirrored.experiments import placement
from mirrored.experiments.display import Display
from mirrored.experiments.job import Job, JobError, Record
from mirrored.experiments.messages import Request
from mirrored.experiments.process import Process

_Task = tuple[Job, Record, Request]


class Scheduler:
    """Hands queued jobs to idle workers. It holds the claim on the devices until the last worker has exited."""

    def __init__(self, groups: list[placement.Group], claim: Claim, verbose: bool) -> None:
        self.display = Display(verbose)
        self.lock = threading.RLock()
        self.is_closed = self.is_aborted = False
        self._claim = claim
        self._queue: deque[_Task] = deque()
        self._workers = [_Worker(self, n, group, len(groups)) for n, group in enumerate(groups)]
        self._idle, self._left = list(self._workers), len(groups)
        for worker in self._workers:
            worker.thread.start()

    def check_open(self) -> None:
        if self.is_closed:
            raise RuntimeError("This pool has been shut down, so it takes no more jobs.")

    def add(self, task: _Task) -> None:
        self.display.count("submitted")
        task[0].add_done_callback(lambda job: self.display.count("cancelled") if job.cancelled() else None)
        with self.lock:
            self.check_open()
            self._queue.append(task)
            self._dispatch()

    def kill(self, job: Job) -> None:
        with self.lock:
            for worker in self._workers:
                if worker.job is job:
                    worker.kill()

    def close(self, cancel: bool = False) -> None:
        """Take no more jobs, and let the workers go when there are none left."""
        with self.lock:
            self.is_closed = True
            jobs = [*(job for job, _, _ in self._queue), *(worker.job for worker in self._workers)]
            self._dispatch()
        for job in filter(None, jobs if cancel else ()):
            job.cancel()

    def abort(self) -> None:
        with self.lock:
            self.is_aborted = True
            for worker in self._workers:
                worker.kill()
        self.close(cancel=True)
        self.join()

    def join(self) -> None:
        for worker in self._workers:
            if worker.thread is not threading.current_thread():
                worker.has_ended.wait()

    def free(self, worker: "_Worker") -> None:
        with self.lock:
            worker.job = None
            self._idle.append(worker)
            self._dispatch()

    def retire(self) -> None:
        with self.lock:
            self._left -= 1
            if not self._left:
                self._claim.release()

    def _dispatch(self) -> None:
        while self._idle and self._queue:
            load = Counter(worker.devices for worker in self._workers if worker.job)
            worker = min(self._idle, key=lambda worker: (load[worker.devices], worker.number))
            self._idle.remove(worker)
            task = self._queue.popleft()
            worker.job = task[0]
            worker.inbox.put(task)
        while self._idle and self.is_closed:
            self._idle.pop().inbox.put(None)


class _Worker:
    def __init__(self, scheduler: Scheduler, number: int, devices: placement.Group, workers: int) -> None:
        self.number, self.devices = number, devices
        self.job: Job | None = None
        self.inbox: SimpleQueue[_Task | None] = SimpleQueue()
        self.thread = threading.Thread(target=self._serve, name=f"mirrored-pool-{number}", daemon=True)
        self.has_ended = threading.Event()  # joining a thread is unreliable after Ctrl-C has interrupted a join
        self._scheduler, self._environment = scheduler, placement.environment_for(devices, workers)
        self._listen = partial(scheduler.display.write, number)
        self._process: Process | None = None
        self._was_killed = False

    def kill(self) -> None:
        """Kill the process. The caller must hold the scheduler's lock."""
        if self._process:
            self._was_killed = True
            self._process.kill()

    def _serve(self) -> None:
        try:
            self._warm_up()
            while task := self.inbox.get():
                self._take(*task)
                del task  # free its arguments, shared arrays and result while idle
                self._warm_up()
        finally:
            self._end_process()
            self._scheduler.retire()
            self.has_ended.set()

    def _warm_up(self) -> None:
        if not self._scheduler.is_closed:
            with contextlib.suppress(OSError):  # the next job will report it
                self._living_process()

    def _living_process(self) -> Process:
        if self._process and (self._was_killed or not self._process.is_alive()):
            self._end_process()
        if self._process is None:
            process = Process(self._environment, self._scheduler.display.width_for_jobs())
            with self._scheduler.lock:
                self._process, self._was_killed = process, False
                if self._scheduler.is_aborted:
                    self.kill()
        assert self._process
        return self._process

    def _end_process(self) -> str:
        process = self._process
        how = process.close() if process else ""
        with self._scheduler.lock:
            self._process = None
        return how

    def _take(self, job: Job, record: Record, request: Request) -> None:
        problem = None if job.cancelled() else self._prepare()
        if self._scheduler.is_aborted:
            job.cancel()
        if not job.set_running_or_notify_cancel():
            self._scheduler.free(self)
            return
        record.devices, record.worker, record.started = self.devices, self.number, time.time()
        self._scheduler.display.start(record)
        record.outcome, value = ("crashed", problem) if problem else self._run(request)
        record.finished = time.time()
        self._scheduler.display.finish(record)
        self._scheduler.free(self)
        (job.set_result if record.outcome == "done" else job.set_exception)(value)

    def _prepare(self) -> Exception | None:
        """Wait for the process to be ready. Returns the error if it could not start."""
        try:
            if self._living_process().wait_until_ready(self._listen):
                return None
        except OSError as error:
            return error
        return JobError(f"A worker could not start: it {self._end_process()}. Its output is printed above.")

    def _run(self, request: Request) -> tuple[str, Any]:
        """The outcome, and the result or the exception."""
        assert self._process
        try:
            reply, is_sound = self._process.run(request, self._listen)
        except MemoryError as error:  # half of a reply is still in the pipe
            self._process.kill()
            self._end_process()
            return "failed", error
        how = "" if is_sound else self._end_process()
        if reply is None and self._was_killed:
            return "killed", JobError("The job was killed.")
        if reply is None:
            return "crashed", JobError(f"The job's process {how}.")
        try:
            return "done", reply.result()
        except Exception as error:
            return "failed", error.with_traceback(None)
