"""When a fit is backed up, and how it resumes from a backup."""

import signal
import sys
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from datetime import timedelta
from itertools import chain, islice
from pathlib import Path
from time import monotonic
from typing import Any

from mirrored import seeds
from mirrored.callbacks import BackupAndRestore, Callback, CallbackList, CSVLogger, History, ModelCheckpoint
from mirrored.runtime.step import Step
from mirrored.saving.state import counters, metric_variables
from mirrored.training.data.feed import Batch
from mirrored.training.eager_steps import EagerStep
from mirrored.training.loop.batches import read_logs
from mirrored.training.loop.epochs import Position, Recovery, Validation
from mirrored.training.loop.interrupts import StopSignals
from mirrored.training.loop.polling import ErrorPoller
from mirrored.training.recovery.backups import Backup, States
from mirrored.training.recovery.shared_backups import SharedBackup, chiefs_options
from mirrored.variables import Variable

# The iterables that unfinished fits in this process have read from. On resuming, they are already in position.
_under_way: dict[Path, list[Any]] = {}


@contextmanager
def recovery_for(
    poller: ErrorPoller,
    start: Position,
    steps_per_epoch: int | None,
    validation: Validation | None,
    hooks: CallbackList,
) -> Iterator[Recovery]:
    options = [callback for callback in hooks._members() if isinstance(callback, BackupAndRestore)]
    if len(options) > 1:
        raise ValueError(f"`callbacks` can hold one BackupAndRestore, but holds {len(options)}.")
    if poller.feed.backend.group.size > 1:
        options = chiefs_options(options, poller.feed.backend.group)
    if not options:
        yield Recovery(start)
        return
    recovery = _BackupRecovery(options[0], poller, start, steps_per_epoch, validation, hooks)
    with recovery.signals:
        yield recovery
    if recovery.is_told_to_stop():
        recovery.signals.exit_if_received()  # keep the backup: the script has not yet saved its result
    recovery.backup.finish()
    _under_way.pop(recovery.backup.path, None)


class _BackupRecovery(Recovery):
    def __init__(
        self,
        options: BackupAndRestore,
        poller: ErrorPoller,
        start: Position,
        steps_per_epoch: int | None,
        validation: Validation | None,
        hooks: CallbackList,
    ) -> None:
        super().__init__(start)
        group = self._group = poller.feed.backend.group
        self.backup, self.signals = SharedBackup(options, group) if group.size > 1 else Backup(options), StopSignals()
        self._options, self._poller, self._validation, self._hooks = options, poller, validation, hooks
        self._model, self._callbacks = hooks.model, _by_name(hooks._members())
        self._plan = {
            "the number of rows": poller.feed.rows,
            "`batch_size`": poller.feed.batch_size,
            "the number of batches": poller.feed.steps,
            "`steps_per_epoch`": steps_per_epoch and int(steps_per_epoch),
            "`shuffle`": start.seed is not None,
        }
        self._first_epoch, self._steps = int(start.epoch), 0  # of the whole fit
        self._record = self.backup.read_record()
        if self._record and self._record["steps"]:
            self._resume_from(self._record)
        self._position = self._saved = replace(self.start, epoch=int(self.start.epoch))
        self._saved_at = monotonic()
        self._counters: list[tuple[Any, Any]] = []
        self._step: Step | None = None  # the latest training step

    # Restoring

    def _resume_from(self, record: dict[str, Any]) -> None:
        for name, value in self._plan.items():
            if (saved := record["plan"].get(name)) != value:
                raise self.backup.refusal(f"There {name} is {saved}, but here it is {value}.")
        position = Position(**record["position"])
        if position.epoch < self.start.epoch:
            raise self.backup.refusal(f"It is of epoch {position.epoch}, but `initial_epoch` is {self.start.epoch}.")
        self.start, self.is_resumed = position, True
        self._first_epoch, self._steps = record["first_epoch"], record["steps"]

    def begin(self) -> None:
        self._spare_later_checkpoints()
        appending = {n: c for n, c in self._callbacks.items() if isinstance(c, CSVLogger) and c.append}
        if self.is_resumed:
            if not self.start.step or self.start.epoch >= self._hooks.params["epochs"]:
                self._restore()
            self._catch_up()
            if self._hooks.params["verbose"] and self._group.is_chief:
                print(f"Resuming from {self.backup.path}, after {self.start.epoch} epochs and {self.start.step} steps.")
        elif self._group.barrier("opening the logs", payload=bool(appending)):
            # Without a backup of the start, rows written before the first real one would be there twice.
            for name, logger in appending.items():
                if self._record and self._record["plan"] == self._plan and name in self._record["states"]:
                    logger._set_state(self._record["states"][name])
            self._back_up()
        pollers = [self._poller, *([self._validation.poller] if self._validation else [])]
        _under_way[self.backup.path] = [poller.feed.source for poller in pollers]

    def rejoin(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        """Restore only now, to undo the repeated effects of `on_epoch_begin`, such as lowering the learning rate."""
        specs = self._poller.feed.specs
        ahead = list(islice(batches, 1 if specs is None or self._model.run_eagerly else 0))
        specs = ahead[0].specs if ahead else specs
        if specs is not None:  # metrics get their variables from the first trace
            self._step = self._poller.programs.function("train").step_for(specs)
        if isinstance(self._step, EagerStep) and ahead:
            self._step.dry_run(ahead[0].data.take(ahead[0].rows))
        self._restore()
        return chain(ahead, batches)

    def _running_sums(self) -> list[Variable]:
        """The metric variables that training updates. Those of validation alone may not exist yet in a new process."""
        return [v for v in metric_variables(self._model) if self._step and self._step.writes(v.storage)]

    def _restore(self) -> None:
        assert self._record is not None
        states, latest = self.backup.restore(self._model, self._running_sums()), History()
        seeds.set_state(self._record["seeds"])
        self._model.stop_training = self._record["stopped"]
        for name, callback in (self._callbacks | {"logs": latest}).items():
            if name in states:
                callback._set_state(states[name])
        self.logs = {name: values[0] for name, values in latest.history.items()}
        self._saved_at = monotonic()

    def _catch_up(self) -> None:
        def is_new(poller: ErrorPoller) -> bool:
            return all(poller.feed.source is not source for source in _under_way.get(self.backup.path, ()))

        feed, epochs = self._poller.feed, range(self._first_epoch, self.start.epoch)
        if is_new(self._poller):
            endless = bool(self._plan["`steps_per_epoch`"])
            feed.catch_up(self._steps // feed.steps if endless and feed.steps else len(epochs), self._steps, endless)
        if (validation := self._validation) and is_new(validation.poller):
            feed, runs = validation.poller.feed, sum(validation.is_due(epoch + 1) for epoch in epochs)
            is_whole = not validation.steps or validation.steps >= (feed.steps or 0)
            feed.catch_up(runs if is_whole else 0, runs * (validation.steps or 0), endless=False)

    def _spare_later_checkpoints(self) -> None:
        """Keep a repeated fit from overwriting a later fit's checkpoints, which that one will not write again."""
        records = list(self.backup.later_records())
        if records and not self.is_resumed:
            warnings.warn(
                f"{self.backup.path.parent} holds the backup of a later call to `fit`, which will resume in its turn. "
                "This call starts afresh. With `delete_checkpoint=False`, finished calls are not trained again.",
                stacklevel=4,
            )
        written = {path for r in records for state in r["states"].values() for path in state.get("_written", ())}
        for callback in self._callbacks.values():
            if isinstance(callback, ModelCheckpoint):
                callback._spared = {path for path in written if Path(path).exists()}

    # Backing up

    def after_step(self, step: Step, rows: int) -> None:
        self._steps, self._step = self._steps + 1, step
        self._position = Position(self.start.seed, self._position.epoch, self._position.step + 1)
        every = self._options.save_freq
        is_due = self._is_urgent() or (not isinstance(every, str | timedelta) and self._steps % every == 0)
        if is_due and not self._model.stop_training:  # if it stops, the epoch's end is next
            self.logs = read_logs(self._poller, step)  # this raises any fault that is still on the device
            self._back_up()

    def before_validation(self, logs: dict[str, Any]) -> None:
        self.logs = logs
        self._counters = [(variable, variable.numpy()) for variable in counters(self._model)]

    def after_test_step(self, step: Step, rows: int) -> None:
        """On a stop signal, abandon validation, which may outlast the job's grace period. It runs again on resuming."""
        if self.is_told_to_stop() and not self._model.stop_training:
            for variable, value in self._counters:
                variable.assign(value)
            self._back_up()

    def after_epoch(self, logs: dict[str, Any]) -> None:
        self.logs, self._position = logs, Position(self.start.seed, self._position.epoch + 1)
        if self._options.save_freq == "epoch" or self._is_urgent():
            self._back_up()

    def end(self) -> None:
        if self._position != self._saved and (self.is_told_to_stop() or not self._options.delete_checkpoint):
            self._back_up()

    def _is_urgent(self) -> bool:
        every = self._options.save_freq
        is_old = isinstance(every, timedelta) and monotonic() - self._saved_at >= every.total_seconds()
        return bool(self._group.barrier("timing the backups", payload=is_old or self.signals.received))

    def is_told_to_stop(self) -> bool:
        """Whether any worker has received a stop signal."""
        signals = self._group.barrier("checking for signals", payload=self.signals.received)
        if signals:
            self.signals.received = signals[min(signals)]
        return bool(signals)

    def _back_up(self) -> None:
        """Write a backup, and then exit if a stop signal has come."""
        if self._poller.ended:  # steps since the error were skipped, so the position is ahead of the weights
            return
        record = {
            "plan": self._plan,
            "position": asdict(self._position),
            "first_epoch": self._first_epoch,
            "steps": self._steps,
            "stopped": bool(self._model.stop_training),
            "seeds": seeds.get_state(),
        }
        self.backup.write(self._model, record, self._states(), self._running_sums())
        self._saved, self._saved_at = self._position, monotonic()
        if self.is_told_to_stop():
            if self._group.is_chief:
                name = signal.Signals(self.signals.received).name
                print(f"\n{name}: backed up to {self.backup.path}", file=sys.stderr)
            self.signals.exit_if_received()

    def _states(self) -> States:
        latest = History()  # it knows how to store logs of any kind
        latest.on_epoch_end(0, self.logs)
        return {name: callback._get_state() for name, callback in (self._callbacks | {"logs": latest}).items()}


def _by_name(callbacks: list[Callback]) -> dict[str, Callback]:
    """Name callbacks by class and order, so that a script may add or drop one of another class between runs."""
    counts, named = Counter[str](), {}
    for callback in callbacks:
        kind = type(callback).__name__
        named[f"{kind} {counts[kind]}"] = callback
        counts[kind] += 1
    return named
